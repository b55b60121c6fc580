"""Puts runs in order, with a timeline for each platform and each line of torch that runs beside another."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from packaging.version import Version

from sdpa_harness.report.stored_runs import StoredRun
from sdpa_harness.results.files import blaming
from sdpa_harness.results.records import RunHeader

_GIVEN_UP_AFTER = timedelta(days=7)  # Stable or nightly torch is no longer run if only the other has been for so long.


@dataclass(frozen=True, eq=False)
class Timeline:
    """Runs that are compared with each other, the oldest first. Elsewhere a run is its index here."""

    title: str
    runs: Sequence[StoredRun]
    is_still_run: bool = True

    @functools.cached_property
    def names(self) -> list[str]:
        """Each run's label, with the first thing that tells it from others of that label or of none."""
        uses = Counter((run.header.label, mark) for run in self.runs for mark in ("", *_marks(run)))
        names = []
        for run, label in ((run, run.header.label) for run in self.runs):
            mark = next((mark for mark in _marks(run) if uses[label, mark] == 1), run.place)
            names.append(mark if not label else label if uses[label, ""] == 1 else f"{label} ({mark})")
        return names

    @functools.cached_property
    def _asked(self) -> list[object]:
        return [(run.header.selection, run.header.backends) for run in self.runs]

    def torch(self, run: int) -> str:
        return self.runs[run].header.environment.torch

    def changes(self, earlier: int, later: int) -> list[str]:
        then, now = (_facts(self.runs[run].header) for run in (earlier, later))
        return [f"{name} {then[name]} -> {now[name]}" for name in now if then.get(name, now[name]) != now[name]]

    def changed(self, earlier: int, later: int) -> str:
        return f"changed: {', '.join(self.changes(earlier, later)) or 'nothing that a run records'}"

    def are_one_job(self, run: int, others: range) -> bool:
        """Returns whether the others only tried other cases or backends on the same torch."""
        return all(self.torch(other) == self.torch(run) and self._asked[other] != self._asked[run] for other in others)

    def is_current(self, run: int) -> bool:
        """Returns whether no later run should have repeated this one's checks."""
        return self.is_still_run and self.are_one_job(run, range(run + 1, len(self.runs)))

    @property
    def extent(self) -> str:
        gaps = [name for name, run in zip(self.names, self.runs, strict=True) if not run.header.complete]
        words = (
            f"{self.title}: {len(self.runs):,} run{'s' if self.runs[1:] else ''}, {self.names[0]} to {self.names[-1]}"
        )
        return words + (f"; {gaps[-1]} did not finish" if gaps else "") + ("" if self.is_still_run else "; given up")


def timelines(runs: Sequence[StoredRun], *, by_version: bool = False) -> list[Timeline]:
    """`runs` are in the order of time."""
    found = []
    for platform in sorted({run.header.environment.platform for run in runs}):
        own = [run for run in runs if run.header.environment.platform == platform]
        lines = {"": sorted(own, key=_version)} if by_version else _torch_lines(own)
        for name, line in lines.items():
            title = f"{platform} ({name})" if len(lines) > 1 else platform
            is_still_run = not line[-1].header.started or own[-1].age[0] - line[-1].age[0] <= _GIVEN_UP_AFTER
            found.append(Timeline(title, line, by_version or is_still_run))
    return found


def _torch_lines(runs: Sequence[StoredRun]) -> dict[str, list[StoredRun]]:
    """A build follows the one before it, unless that one has taken turns with it and has not yet missed two."""
    lines: dict[str, list[StoredRun]] = {}
    for channel in ("stable", "nightly"):
        own = [run for run in runs if _version(run).is_devrelease == (channel == "nightly")]
        # A nightly's version changes every day, so only its suffix names the build.
        builds = [re.sub(r".*\.dev\d*", "nightly", run.header.environment.torch) for run in own]
        for run, build in zip(own, builds, strict=True):
            turns = [at for at, each in enumerate(builds) if each == build]
            gap = max((later - at for at, later in itertools.pairwise(turns)), default=0)
            is_beside = build != builds[-1] and gap > 1 and len(builds) - turns[-1] <= 2 * gap
            lines.setdefault(f"torch {build}" if is_beside else channel, []).append(run)
    return lines


def _version(run: StoredRun) -> Version:
    with blaming(f"{run.place}: its torch version"):
        return Version(Version(run.header.environment.torch).public)  # A build's suffix says nothing of its age.


def _marks(run: StoredRun) -> list[str]:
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
