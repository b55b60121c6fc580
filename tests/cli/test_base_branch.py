"""A change may turn a failure green by editing the baseline, the known issues or the settings. Its report says so."""

import shlex
import shutil
import subprocess

import pytest

from builders import accept, make_result, make_run
from rendered import lines_in_view

pytest_plugins = ["builders"]

SETTINGS = '[tool.sdpa-harness]\nsuite = "tiny.toml"\nbackend = ["current:kernel"]\njobs = 1\n'
ISSUE = 'schema = 1\n[[issue]]\nid = "strides"\nexplanation = "Later."\nbackends = ["current:kernel"]\n'
ISSUE += 'findings = ["mismatch", "nonfinite", "weights_sum"]\n'
DECLINES = "from mine import correct\ndef kernel(q, k, v):\n    if not v.is_contiguous():\n"
DECLINES += "        raise NotImplementedError\n    return correct(q, k, v)"


class Repository:
    def __init__(self, folder, cli):
        self.folder, self.cli = folder, cli
        self.git("init", "--quiet")
        self.write("tiny.toml", 'q_len = [3, 4]\nv_layout = ["contiguous", "padded"]')
        self.write("pyproject.toml", SETTINGS)
        self.use("correct")

    def git(self, *words):
        subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", *words], cwd=self.folder, check=True)

    def write(self, name, text):
        (self.folder / name).write_text(text)

    def use(self, kernel):
        self.write("current.py", f"from mine import {kernel} as kernel")

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "--quiet", "--message=base")

    def comment(self, code=0):
        done = self.cli("run", "--base=HEAD", "--out=out")
        assert done.returncode == code, done.stdout + done.stderr
        return "\n".join(lines_in_view((self.folder / "out/report.md").read_text()))


@pytest.fixture
def repository(cli_here, tmp_path):
    return Repository(tmp_path, cli_here)


def test_a_baseline_that_is_recorded_anew_says_what_it_accepts_once(repository, cli_here, tmp_path):
    cli_here("baseline", "update")
    repository.commit()
    assert repository.comment().startswith("SDPA harness: OK\n")
    repository.use("v_with_k_row_stride")
    assert repository.comment(code=1).startswith("SDPA harness: FAILED\n")

    cli_here("baseline", "update", "out")
    comment = repository.comment()
    assert comment.startswith("SDPA harness: ACCEPTS 2 checks that would fail\n")
    assert "current:kernel: wrong output" in comment
    assert "newly accepts checks that fail or no longer run: 2 of current:kernel" in comment
    assert comment.count("\n") < 15
    (command,) = (line for line in comment.splitlines() if line.startswith("sdpa-harness run"))
    assert cli_here(*shlex.split(command)[1:]).returncode == 1
    shutil.copytree(tmp_path / "out", tmp_path / "stored")
    assert "Newly accepted" in cli_here("report", "stored").stdout
    assert "Newly accepted" in cli_here("run", "--base=HEAD", "--out=out", "--resume").stdout

    repository.commit()
    assert repository.comment().startswith("SDPA harness: OK\n")


def test_a_call_that_is_no_longer_taken_is_accepted_too(repository, cli_here):
    cli_here("baseline", "update")
    repository.commit()
    repository.write("current.py", DECLINES)
    cli_here("baseline", "update")
    assert "ACCEPTS 2 checks that would fail\ncurrent:kernel: it declines the call" in repository.comment()


def test_a_known_issue_that_is_added_or_widened_is_named(repository):
    repository.use("v_with_k_row_stride")
    repository.commit()
    repository.write("pyproject.toml", SETTINGS + 'known-issues = ["known.toml"]')
    repository.write("known.toml", ISSUE + 'where = "q_len=3"')
    comment = repository.comment(code=1)
    assert "Newly accepted" in comment
    assert 'The known issue strides is new: "Later."' in comment

    repository.commit()
    repository.write("known.toml", ISSUE)
    comment = repository.comment()
    assert comment.startswith("SDPA harness: ACCEPTS 1 check that would fail\n")
    assert "The known issue strides has other conditions" in comment


def test_a_gate_that_is_added_accepts_the_unguarded_failures(repository):
    repository.use("v_with_k_row_stride")
    repository.commit()
    repository.write("pyproject.toml", SETTINGS + 'gate = "contiguous-qkv"')
    assert repository.comment().startswith("SDPA harness: ACCEPTS 2 checks")
    repository.commit()
    assert repository.comment().startswith("SDPA harness: OK\n")


def test_rules_that_this_job_does_not_exercise_are_named_too(repository, tmp_path):
    for platform in ("cuda-sm80", "cuda-sm90"):
        accept(make_run(make_result(backend="flash"), platform=platform), tmp_path / "baselines")
    repository.commit()
    accept(make_run(make_result("crash", backend="flash"), platform="cuda-sm90"), tmp_path / "baselines")
    (tmp_path / "baselines/cuda-sm80.jsonl").unlink()
    repository.write("pyproject.toml", SETTINGS + 'where = "q_len=3"')
    assert sorted(repository.comment().splitlines()[:5]) == sorted(
        [
            "SDPA harness: RULES CHANGED",
            "This change edits the rules that judge it:",
            "The baseline baselines/cuda-sm90.jsonl newly accepts checks that fail or no longer run: 1 of flash",
            "The baseline cuda-sm80.jsonl is deleted",
            "The setting where was unset, and is q_len=3",
        ]
    )


DECLARES = "import mine, sdpa_harness\nkernel = sdpa_harness.supports(precision='bf16')(mine.correct)"


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("tiny.toml", "q_len = 3", "The suite tiny.toml is edited"),
        ("current.py", DECLARES, "now judged by other conventions than in the baseline: precision=bf16"),
    ],
)
def test_a_smaller_suite_or_a_looser_declaration_is_named(repository, cli_here, name, text, words):
    cli_here("baseline", "update")
    repository.commit()
    repository.write(name, text)
    cli_here("baseline", "update")
    comment = repository.comment()
    assert (comment.startswith("SDPA harness: RULES CHANGED"), words in comment) == (True, True)
    repository.commit()
    assert repository.comment().startswith("SDPA harness: OK")


@pytest.mark.parametrize(
    ("before", "words"),
    [("", "The setting suite was unset"), (SETTINGS + "timeuot = 1", "base branch's rules cannot be read")],
)
def test_first_or_repaired_settings_and_a_first_baseline_are_named(repository, cli_here, before, words):
    repository.write("pyproject.toml", before)
    repository.commit()
    repository.write("pyproject.toml", SETTINGS)
    cli_here("baseline", "update")
    comment = repository.comment()
    assert (words in comment, "is new, so the base branch has nothing to compare with" in comment) == (True, True)


def test_a_change_that_fail_on_names_is_accepted_by_a_new_baseline(repository, cli_here):
    repository.write("pyproject.toml", SETTINGS + 'fail-on = "fixed"')
    repository.use("v_with_k_row_stride")
    cli_here("baseline", "update")
    repository.commit()
    repository.use("correct")
    cli_here("baseline", "update")
    assert repository.comment().startswith("SDPA harness: ACCEPTS 2 checks")


def test_a_baseline_that_is_a_link_is_followed(repository, cli_here, tmp_path):
    repository.use("v_with_k_row_stride")
    cli_here("baseline", "update", "--baseline=common/one.jsonl")
    (tmp_path / "baselines").mkdir()
    (tmp_path / "baselines/cpu.jsonl").symlink_to("../common/one.jsonl")
    repository.commit()
    assert repository.comment().startswith("SDPA harness: OK")


MODEL = """import torch
ROWS = 80
class Layer(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)
def load(device):
    return Layer(), (torch.ones(1, 2, ROWS, 16),)
"""


@pytest.mark.parametrize(
    ("old", "new", "word"),
    [("= 80", "= 8", "RULES CHANGED"), ("1, 2, ROWS", "1, 1, ROWS", "RULES CHANGED"), ("x, x, x", "x, x, -x", "OK")],
)
def test_other_inputs_for_a_model_are_named_and_an_edit_to_its_layers_is_not(repository, old, new, word):
    repository.write("pyproject.toml", SETTINGS + 'model = "net:load"')
    repository.write("net.py", MODEL)
    repository.commit()
    repository.write("net.py", MODEL.replace(old, new))
    assert repository.comment().startswith(f"SDPA harness: {word}\n")


def test_a_base_that_is_not_there_is_refused(repository, cli_here):
    repository.commit()
    done = cli_here("run", "--base=origin/main")
    assert (done.returncode, "origin/main is no commit of this repository" in done.stderr) == (2, True)
