"""The steps of the reusable nightly workflow: a job for each shard of each leg, then one report and a history."""

import dataclasses
import os
import re
import shutil
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from sdpa_harness.errors import HarnessError, UsageError
from sdpa_harness.github import job
from sdpa_harness.github.api import PLAIN_NAME, GitHub, Json
from sdpa_harness.report.comment import markdown
from sdpa_harness.report.formats import write_reports
from sdpa_harness.report.summary import RunReport, overall_outcome
from sdpa_harness.results.files import as_usage_error, write_atomically
from sdpa_harness.results.runs import REPORT_FILES, RESULTS_FILE, merge_folders, read_run

_MAX_JOBS = 256  # GitHub allows no more in a matrix.


class Leg(Struct, forbid_unknown_fields=True):
    """docs/ci.md describes each key."""

    name: Annotated[str, Meta(pattern=rf"^{PLAIN_NAME}\Z", max_length=100)]
    runner: str | list[str] | Json
    container: str | Json = ""
    install: str = ""
    env: dict[str, str | int] = {}
    args: str = ""
    shards: Annotated[int, Meta(ge=1, le=_MAX_JOBS)] = 1
    platform: str = ".*"

    def __post_init__(self) -> None:
        if not (self.container or self.install):
            raise ValueError(f"{self.name} needs `container` or `install`, to get its torch")
        try:
            re.compile(self.platform)
        except re.error as error:
            raise ValueError(f"the `platform` of {self.name} is no regular expression: {error}") from None

    def artifact(self, shard: int) -> str:
        return f"sdpa-shard.{self.name}.{shard}-of-{self.shards}"


def _legs() -> list[Leg]:
    with as_usage_error("legs"):
        legs = msgspec.yaml.decode(os.environ["LEGS"], type=list[Leg])
    if not legs:
        raise UsageError("legs: the list is empty")
    names = [leg.name.lower() for leg in legs]  # The names of artifacts ignore case.
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"legs: two are named {repeated[0]}")
    if sum(leg.shards for leg in legs) > _MAX_JOBS:
        raise UsageError(f"legs: GitHub runs at most {_MAX_JOBS} shards in all")
    return legs


def _runs_artifact() -> str:
    """Each calling workflow has its own history."""
    return f"sdpa-runs.{job.workflow_name(os.environ['GITHUB_WORKFLOW_REF'])}"


def plan() -> int:
    jobs = [
        msgspec.structs.asdict(leg) | {"shard": f"{shard}/{leg.shards}", "artifact": leg.artifact(shard)}
        for leg in _legs()
        for shard in range(1, leg.shards + 1)
    ]
    job.set_output("jobs", msgspec.json.encode(jobs).decode())
    job.set_output("runs-artifact", _runs_artifact())
    return 0


def shard() -> int:
    options = [] if (part := os.environ["SDPA_SHARD"]) == "1/1" else [f"--shard={part}"]
    code = job.run_checks(os.environ["SDPA_ARGS"], options, Path(os.environ["SDPA_FOLDER"]))
    return 0 if code == 1 else code  # A wrong kernel is left to the report, which sees all shards.


def report() -> int:
    github, reports, gaps = GitHub(), [], []
    artifacts = github.artifacts(os.environ["GITHUB_RUN_ID"])
    for leg in _legs():
        try:
            reports.append(_merge(leg, github, artifacts))
        except HarnessError as error:
            gaps.append(job.gap(f"The leg {leg.name}", error))
    text = markdown(reports, gaps, link=job.run_url(os.environ["GITHUB_RUN_ID"]), commit=os.environ["GITHUB_SHA"])
    job.summarize(text)
    out = job.temporary("sdpa-report")
    write_atomically(out / REPORT_FILES["markdown"], [text.encode(errors="backslashreplace")])
    if reports:
        write_reports(reports, out, REPORT_FILES.keys() - {"markdown"}, gaps)
    outcome = overall_outcome(reports, gaps)
    if outcome.exit_code:
        job.annotate("error", f"{outcome.word}: {outcome.verdict}")
    return outcome.exit_code


def _merge(leg: Leg, github: GitHub, artifacts: dict[str, Json]) -> RunReport:
    shards = []
    for at in range(1, leg.shards + 1):
        if (name := leg.artifact(at)) not in artifacts:
            raise UsageError(f"shard {at}/{leg.shards} left no run")
        shards.append(job.require_run(github.download(artifacts[name], job.temporary(name), job.JOB_FILES)))
    platform = read_run(shards[0]).header.environment.platform
    if not re.fullmatch(leg.platform, platform):
        raise UsageError(f"it ran on {platform}, which does not match {leg.platform}")
    folder = job.temporary("sdpa-runs") / leg.name
    if leg.shards == 1:  # Then a run that was cut short, as by --minutes, is reported as far as it got.
        shutil.copytree(shards[0], folder, dirs_exist_ok=True)
    else:
        merge_folders(shards, folder)
    merged = job.read_report(folder)
    merged.run.header.label = leg.name  # The stored run has no label, so that the history names it by its date.
    return merged


def history() -> int:
    # These modules import pandas, which takes a second.
    from sdpa_harness.report.history import History
    from sdpa_harness.report.stored_runs import build_timelines, find_runs

    github, nights = GitHub(), [job.temporary("sdpa-runs")]
    for artifact in _earlier_nights(github):
        try:
            folder = job.temporary(f"night-{artifact['id']}")
            find_runs([github.download(artifact, folder, (RESULTS_FILE, f"{RESULTS_FILE}.parquet"))])
            nights.append(folder)
        except HarnessError as error:
            job.annotate("warning", f"The history lacks the night of {artifact['created_at']}: {error}")
    timelines = []
    for leg in _legs():  # Two legs on one platform are not compared with each other.
        if runs := [night / leg.name for night in nights if (night / leg.name / RESULTS_FILE).exists()]:
            for timeline in build_timelines(find_runs(runs)):
                timelines.append(dataclasses.replace(timeline, title=f"{leg.name} on {timeline.title}"))
    if timelines:
        found, out = History(timelines), job.temporary("sdpa-report")
        for name in ("history.md", "history.html"):
            write_atomically(out / name, [found.document(out / name).encode(errors="backslashreplace")])
        job.summarize((out / "history.md").read_text("utf-8"))
    return 0


def _earlier_nights(github: GitHub) -> list[Json]:
    """Returns the newest artifacts of this branch. A fork's pull request can upload one of the same name."""
    here = (int(os.environ["GITHUB_REPOSITORY_ID"]), os.environ["GITHUB_REF_NAME"])
    by_run: dict[int, Json] = {}
    found = github.items("actions/artifacts", "artifacts", name=_runs_artifact())
    for artifact in sorted(found, key=lambda each: each["created_at"], reverse=True):
        run = artifact["workflow_run"]
        if (run["head_repository_id"], run["head_branch"]) == here and not artifact["expired"]:
            by_run.setdefault(run["id"], artifact)
    by_run.pop(int(os.environ["GITHUB_RUN_ID"]), None)
    return list(by_run.values())[: max(0, int(os.environ["NIGHTS"]) - 1)]
