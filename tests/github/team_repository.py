"""Another team's repository, with a kernel and a model, set up from the examples in docs/ci.md."""

import re

from markdown_it import MarkdownIt
from mock_github import BOT, HOME
from workflow_runner import WorkflowRun, git

from folders import ROOT
from rendered import html_of, text_of

KERNEL = """
import torch

import sdpa_harness


@sdpa_harness.supports(dtypes=["fp32"], masks=[], gqa=False, dropout=False)
def attention(query, key, value, scale=None):
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return torch.softmax(query @ key.mT * scale, -1) @ value
"""
WRONG_KERNEL = KERNEL.replace("@ value", "@ value * 1.1")
MODEL = """
import torch


class Attention(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)


def build(device):
    return Attention(), (torch.randn(1, 2, 8, 16, device=device),)
"""
SUITE = 'dtype = "fp32"\nq_len = [3, 20]\nkv_len = 40\n'
CHECK, COMMENT, NIGHTLY = (f".github/workflows/{name}.yml" for name in ("attention", "attention-comment", "nightly"))


def examples(path):
    """Returns the manual's examples of this file, without the comment that names it."""
    blocks = (each.content for each in MarkdownIt().parse((ROOT / "docs/ci.md").read_text()) if each.type == "fence")
    return [block.partition("\n")[2] for block in blocks if block.startswith(f"# {path}\n")]


SETTINGS = examples("pyproject.toml")[0].replace('"pr"', '"tiny.toml"')


class Rendered:
    """Markdown as GitHub shows it."""

    def __init__(self, markdown):
        self.html = html_of(markdown)
        self.text = text_of(self.html).strip()
        self.verdict = re.match(r"SDPA harness: ([A-Z]+)", self.text)[1]


class Repository:
    def __init__(self, github, jobs_folder):
        self.github, self.folder, self.jobs_folder = github, github.git_folder, jobs_folder
        git(self.folder, "init", "-q", "--initial-branch=main")
        files = {path: examples(path)[0] for path in (CHECK, COMMENT, NIGHTLY)}
        files["pyproject.toml"] = re.sub("model = .*\n", "", SETTINGS)  # The model would add seconds to each run.
        self.commit(files | {"my_kernel.py": KERNEL, "my_model.py": MODEL, "tiny.toml": SUITE})

    def commit(self, files):
        for path, text in files.items():
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / path).write_text(text)
        git(self.folder, "add", "--", *files)
        git(self.folder, "commit", "-q", "--allow-empty", "-m", "Change")
        return git(self.folder, "rev-parse", "HEAD")

    def push(self, files, source=HOME, number=1, event="pull_request", workflow=CHECK):
        """Adds a commit to a pull request, and returns the workflow run that this queues."""
        if number not in self.github.pulls:
            git(self.folder, "branch", f"change-{number}")
        git(self.folder, "switch", "-q", f"change-{number}")
        sha = self.commit(files)
        git(self.folder, "switch", "-q", "--detach", "main")
        git(self.folder, "merge", "-q", "--no-ff", "-m", "Merge", sha)
        merge = git(self.folder, "rev-parse", "HEAD")
        git(self.folder, "update-ref", f"refs/pull/{number}/merge", merge)
        git(self.folder, "switch", "-q", "main")
        head = {"sha": sha, "repo": source, "ref": "change", "label": f"{source['owner']['login']}:change"}
        pull = {"number": number, "head": head, "base": {"sha": git(self.folder, "merge-base", "main", sha)}}
        self.github.pulls[number] = pull
        return WorkflowRun(self.github, self.jobs_folder, workflow, event, {"pull_request": pull}, merge)

    def start(self, workflow, event_name, event=None):
        sha = git(self.folder, "rev-parse", "main")
        return WorkflowRun(self.github, self.jobs_folder, workflow, event_name, event or {}, sha)

    def after(self, run, workflow=COMMENT):
        """Returns the workflow run that the end of another one queues."""
        facts = {"id": run.id, "path": run.path, "event": run.context["event_name"], "head_sha": run.head["sha"]}
        facts |= {"head_repository": run.head["repo"], "head_branch": run.head["ref"]}
        facts["conclusion"] = "failure" if any(run.exit_codes) else "success"
        return self.start(workflow, "workflow_run", {"workflow_run": facts})

    @property
    def comment(self):
        """The only comment of the workflows, which is on the first pull request."""
        (only,) = [each for each in self.github.comments if each["user"]["login"] == BOT]
        assert only["number"] == 1
        return Rendered(only["body"])
