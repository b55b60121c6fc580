"""The action's last step: writes the job's summary, and keeps one comment on all runs of a workflow up to date."""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from sdpa_harness.errors import HarnessError
from sdpa_harness.github import job
from sdpa_harness.github.api import GitHub, Json
from sdpa_harness.report.comment import markdown
from sdpa_harness.report.summary import overall_outcome

_AUTHOR = "github-actions[bot]"
_ARTIFACT = re.compile(r"sdpa-run\.(?P<job>[\w-]+)\.(?P<index>\d{1,3})-of-(?P<total>\d{1,3})\.\d+(\.(?P<name>.+))?")


def update() -> int:
    event, mode = job.event(), os.environ["COMMENT"]
    if mode == "only":
        if "workflow_run" not in event:
            raise HarnessError("`comment: only` belongs in a workflow that runs on workflow_run")
        run = event["workflow_run"]
        if run["event"] == "pull_request" and run["conclusion"] != "skipped" and run["head_repository"]:
            # The event names no pull request of a fork, and an artifact could name any.
            source = run["head_repository"]
            head = {"label": f"{source['owner']['login']}:{run['head_branch']}", "sha": run["head_sha"], "repo": source}
            _post(run["id"], run["path"], head, number=None, own=None, has_failed=run["conclusion"] != "success")
        return 0
    own, run_id = Path(os.environ["FOLDER"]), os.environ["GITHUB_RUN_ID"]
    pull = event["pull_request"] if os.environ["GITHUB_EVENT_NAME"] == "pull_request" else None
    commit = pull["head"]["sha"] if pull else os.environ["GITHUB_SHA"]
    job.summarize(_render([own.name], lambda _: own, [], run_id, commit))
    if not pull or mode == "false":
        return 0
    if _identity(pull["head"])[0] != event["repository"]["id"]:
        job.annotate("notice", "A fork's job cannot comment. A workflow with `comment: only` can do so for it.")
        return 0
    try:
        _post(run_id, os.environ["GITHUB_WORKFLOW_REF"], pull["head"], pull["number"], own)
    except HarnessError as error:
        job.annotate("warning", f"The comment was not posted. {error}")
    return 0


def _post(
    run_id: str, workflow: str, head: Json, number: int | None, own: Path | None, has_failed: bool = False
) -> None:
    """`has_failed` says that the workflow has ended, and not with success."""
    github, marker = GitHub(), f"<!-- sdpa-harness: {job.workflow_name(workflow)} -->\n"
    posted, artifacts = None, dict[str, Json]()

    def fetch(name: str) -> Path:
        if own and name == own.name:  # So this job is reported even if its upload failed.
            return own
        return github.download(artifacts[name], Path(tempfile.mkdtemp(dir=job.temporary(""))), job.JOB_FILES)

    # Jobs that end together overwrite each other's comment. The last to write sees all runs when it lists again.
    while True:
        artifacts = {name: each for name, each in github.artifacts(run_id).items() if _ARTIFACT.fullmatch(name)}
        if (listed := {each["id"] for each in artifacts.values()}) == posted:
            return
        names = sorted({*artifacts, own.name} if own else artifacts)
        if not names and not has_failed:  # The job with the action was skipped, as by a filter on paths.
            return
        body = marker + _render(names, fetch, _missing_jobs(names), run_id, head["sha"], has_failed)
        for pull in github.items("pulls", state="open", head=head["label"]):
            if _identity(pull["head"]) == _identity(head) and number in (None, pull["number"]):
                _write_comment(github, pull["number"], marker, body)
        posted = listed


def _identity(head: Json) -> tuple[int | None, str]:
    """Returns the repository and the commit of a pull request's head. A deleted fork has no repository."""
    return (head["repo"] or {}).get("id"), head["sha"]


def _render(
    names: list[str], fetch: Callable[[str], Path], gaps: list[str], run_id: str, commit: str, has_failed: bool = False
) -> str:
    reports, unreadable = [], []
    for name in names:
        try:
            reports.append(job.read_report(fetch(name)))
        except HarnessError as error:
            unreadable.append(job.gap(_title(name), error))
    gaps = [*unreadable, *gaps]
    if has_failed and not overall_outcome(reports, gaps).exit_code:
        gaps = ["Another job of this workflow did not succeed, and may have left no run."]
    return markdown(reports, gaps, link=job.run_url(run_id), commit=commit)


def _title(artifact: str) -> str:
    found = _ARTIFACT.fullmatch(artifact)
    assert found
    place = f" ({found['index']} of {found['total']})" if found["total"] != "1" else ""
    return f"The job {found['name'] or found['job'] + place}"


def _missing_jobs(artifacts: list[str]) -> list[str]:
    if not artifacts:
        return ["The workflow left no run."]
    reported = defaultdict(set)
    for found in filter(None, map(_ARTIFACT.fullmatch, artifacts)):
        reported[found["job"], int(found["total"])].add(found["index"])
    return [
        f"Only {len(indices)} of the {total} jobs of {name} reported. The rest are still running, or ended early."
        for (name, total), indices in reported.items()
        if len(indices) < total
    ]


def _write_comment(github: GitHub, number: int, marker: str, body: str) -> None:
    def find_ours() -> list[int]:
        comments = github.items(f"issues/{number}/comments")
        return [
            each["id"]
            for each in comments
            if (each["user"] or {}).get("login") == _AUTHOR and each["body"].startswith(marker.strip())
        ]

    if not (ours := find_ours()):
        created = github.request("POST", f"issues/{number}/comments", json={"body": body}).json()["id"]
        ours = sorted({created, *find_ours()})  # Another job may have made one at the same moment. The oldest stays.
        if ours == [created]:
            return
    github.request("PATCH", f"issues/comments/{ours[0]}", json={"body": body})
    for repeated in ours[1:]:
        github.request("DELETE", f"issues/comments/{repeated}")
