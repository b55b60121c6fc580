"""Puts stored runs in order. Each platform has a timeline, or several if it runs several builds of torch in turn."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from packaging.version import Version

from sdpa_harness.report.stored_runs import StoredRun
from sdpa_harness.results.files import as_usage_error
from sdpa_harness.results.records import RunHeader

_INACTIVE_AFTER = timedelta(days=7)  # A timeline has ended once only others of its platform have run for this long.


@dataclass(frozen=True, eq=False)
class Timeline:
    """Runs that are compared with each other, the oldest first. Methods refer to a run by its index."""

    title: str
    runs: Sequence[StoredRun]
    is_active: bool = True

    @functools.cached_property
    def names(self) -> list[str]:
        """Each run's label. A missing or repeated label is made unique with the run's torch, date or path."""
        uses = Counter((run.header.label, detail) for run in self.runs for detail in ("", *_name_details(run)))
        names = []
        for run in self.runs:
            label = run.header.label
            detail = next((each for each in _name_details(run) if uses[label, each] == 1), run.path)
            if label and uses[label, ""] > 1:
                label = f"{label} ({detail})"
            names.append(label or detail)
        return names

    def torch(self, run: int) -> str:
        return self.runs[run].header.environment.torch

    def changes(self, earlier: int, later: int) -> list[str]:
        then, now = _facts(self.runs[earlier].header), _facts(self.runs[later].header)
        return [f"{name} {then[name]} -> {now[name]}" for name in now if name in then and then[name] != now[name]]

    def describe_changes(self, earlier: int, later: int) -> str:
        return f"changed: {', '.join(self.changes(earlier, later)) or 'nothing that a run records'}"

    def are_one_job(self, run: int, others: range) -> bool:
        """Returns whether the other runs only tried other cases or backends on the same torch."""
        asked = [(each.header.selection, each.header.backends) for each in self.runs]
        return all(self.torch(other) == self.torch(run) and asked[other] != asked[run] for other in others)

    def is_current(self, run: int) -> bool:
        """Returns whether no later run should have repeated this one's checks."""
        return self.is_active and self.are_one_job(run, range(run + 1, len(self.runs)))

    @property
    def description(self) -> str:
        count = f"{len(self.runs):,} run{'s' if len(self.runs) > 1 else ''}"
        text = f"{self.title}: {count}, {self.names[0]} to {self.names[-1]}"
        if unfinished := [name for name, run in zip(self.names, self.runs, strict=True) if not run.header.complete]:
            text += f"; {unfinished[-1]} did not finish"
        return text if self.is_active else f"{text}; no longer run"


def build_timelines(runs: Sequence[StoredRun], *, by_version: bool = False) -> list[Timeline]:
    """`runs` must be in the order of time."""
    timelines = []
    for platform in sorted({run.header.environment.platform for run in runs}):
        own = [run for run in runs if run.header.environment.platform == platform]
        groups = {"": sorted(own, key=_version)} if by_version else _split_by_build(own)
        for name, group in groups.items():
            title = f"{platform} ({name})" if len(groups) > 1 else platform
            is_recent = not group[-1].header.started or own[-1].order[0] - group[-1].order[0] <= _INACTIVE_AFTER
            timelines.append(Timeline(title, group, is_active=by_version or is_recent))
    return timelines


def _split_by_build(runs: Sequence[StoredRun]) -> dict[str, list[StoredRun]]:
    """Splits stable from nightly torch. A build that alternates with the newest is apart until it misses two turns."""
    groups: dict[str, list[StoredRun]] = {}
    for channel in ("stable", "nightly"):
        own = [run for run in runs if _version(run).is_devrelease == (channel == "nightly")]
        # A nightly's version changes every day, so only its suffix names the build.
        builds = [re.sub(r".*\.dev\d*", "nightly", run.header.environment.torch) for run in own]
        for run, build in zip(own, builds, strict=True):
            turns = [at for at, each in enumerate(builds) if each == build]
            gap = max((later - at for at, later in itertools.pairwise(turns)), default=0)
            alternates = build != builds[-1] and gap > 1 and len(builds) - turns[-1] <= 2 * gap
            groups.setdefault(f"torch {build}" if alternates else channel, []).append(run)
    return groups


def _version(run: StoredRun) -> Version:
    with as_usage_error(f"{run.path}: its torch version"):
        return Version(Version(run.header.environment.torch).public)  # A build's suffix says nothing of its age.


def _name_details(run: StoredRun) -> list[str]:
    started, torch = run.header.started, f"torch {run.header.environment.torch}"
    times = [f"{started:%Y-%m-%d}", f"{started:%Y-%m-%d %H:%M}"] if started else []
    return [*times, torch] if _version(run).is_devrelease else [torch, *times]  # A nightly's version is long.


def _facts(header: RunHeader) -> dict[str, str]:
    facts = {**header.environment.facts, "repeat": str(header.repeat), "harness": header.harness}
    facts |= {"torch commit": (header.environment.torch_commit or "")[:10], "commit": (header.commit or "")[:10]}
    if code := header.code:
        sums = {"your source": code.source, "your binaries": code.binaries, "harness code": code.harness, **code.files}
        facts |= {name: f"{value:08x}" for name, value in sums.items()}
    return {name: value for name, value in facts.items() if value}
