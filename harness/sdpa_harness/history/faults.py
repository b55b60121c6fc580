"""Tells when each fault came and went. Each check is followed by itself, and those with one story form a cause."""

import enum
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import pandas as pd

from sdpa_harness.history.timelines import Timeline
from sdpa_harness.report.examples import checks, failure_label
from sdpa_harness.report.grouping import group_results
from sdpa_harness.results.failures import covers, failure_of, is_graver
from sdpa_harness.results.records import EXECUTED, CheckKey, Result

_MAX_COMPARED = 5000  # This many passing checks are enough to find what sets a cause apart.


class Heading(enum.Enum):
    """What a history tells, from the most pressing."""

    BROKE = "Broke, and still broken"
    ARRIVED = "Newly tested, and broken"
    DECLINED = "Declined, after it had run"
    FLAKY = "Flaky"
    DRIFTING = "Drifting toward the error budget"
    FIXED = "Fixed"
    GUARDS = "Guards"
    UNSEEN = "Not tested since it last failed"
    ALWAYS = "Broken throughout"


class Entry(NamedTuple):
    heading: Heading
    title: str
    lines: list[str]
    timeline: Timeline | None = None
    counts: Sequence[int | None] = ()  # So many checks are bad in each run. None stands for no evidence.
    shares: Sequence[float] = ()  # This is a drifting check's share of its budget in each run.


class _Story(NamedTuple):
    heading: Heading
    words: str = ""
    runs: tuple[int, ...] = ()  # The words name these runs.


_Course = dict[int, Result]  # One check has a result in each run that gave it a verdict.


def fault_entries(timeline: Timeline, table: pd.DataFrame) -> list[Entry]:
    """The newest stories come first, and among them those that nobody has explained."""
    has_failed = table["check"].isin(table.loc[table["failure"].notna(), "check"])
    courses: dict[CheckKey, _Course] = defaultdict(dict)
    for run, result in _results(table[has_failed & table["status"].isin(EXECUTED)]):
        if not result.is_unjudged:
            courses[result.key][run] = result
    sound = table[~has_failed & (table["status"] == "pass")].drop_duplicates("check")
    passing = [result for _, result in _results(sound[:: 1 + len(sound) // _MAX_COMPARED])]
    stories: dict[_Story, list[Result]] = defaultdict(list)
    for course in courses.values():
        if failures := [result for result in course.values() if result.is_wrong]:
            stories[_story(timeline, course)].append(failures[-1])
    unfixed = {failure_of(each) for story in stories if story.heading is not Heading.FIXED for each in stories[story]}
    entries = []
    for story in sorted(stories, key=lambda story: -max(story.runs, default=0)):
        for group in sorted(group_results(stories[story], passing), key=lambda group: bool(group.example.known)):
            example, own = group.example, [courses[each.key] for each in group.members]
            lines = [story.words.format(*(timeline.names[run] for run in story.runs))] if story.words else []
            lines += [timeline.changed(*story.runs[:2])] if story.runs[1:] else []
            if story.heading is Heading.FIXED and failure_of(example) in unfixed:
                lines.append("only these were seen to pass; other checks have failed in this way too")
            elif story.heading is not Heading.FIXED and not example.known:
                lines.append(f"rerun: {example.rerun or timeline.runs[-1].header.command(example)}")
            states = [[each[run].is_wrong for each in own if run in each] for run in range(len(timeline.runs))]
            title = f"{timeline.title}: {group.title}: {failure_label(example)}: {checks(len(own))}"
            entries.append(Entry(story.heading, title, lines, timeline, [sum(row) if row else None for row in states]))
    return entries


def _results(rows: pd.DataFrame) -> Iterator[tuple[int, Result]]:
    columns = (rows[name] for name in ("run", "failure", "case", "backend", "guard"))
    for run, failure, case, backend, guard in zip(*columns, strict=True):
        passed = Result(case=case, backend=backend, guard=guard if isinstance(guard, str) else None, status="pass")
        yield run, msgspec.json.decode(failure, type=Result) if isinstance(failure, str) else passed


def _story(timeline: Timeline, course: _Course) -> _Story:
    first, last = min(course), max(course)
    flips = [pair for pair in itertools.pairwise(course) if course[pair[0]].is_wrong != course[pair[1]].is_wrong]
    is_broken = course[last].is_wrong
    streak = [run for run in course if run >= flips[-1][1]] if flips else list(course)
    latest_failure = next(result for result in reversed(course.values()) if result.is_wrong)
    # A fault that came once and went is not flaky, and neither is one that has now stayed for two runs.
    has_returned = len(flips) > 3 or (len(flips) == 3 and not (is_broken or all(timeline.changes(*f) for f in flips)))
    is_unsteady = has_returned or any(each.kind == "not_reproduced" for each in latest_failure.findings)
    if is_unsteady and not (is_broken and len(streak) > 1):
        return _Story(Heading.FLAKY)
    if not is_broken:
        came = "; it came between {} and {}" if flips[1:] else ""
        return _Story(Heading.FIXED, "last bad {}, first good {}" + came, (*flips[-1], *(flips[-2] if came else ())))
    if not timeline.is_current(last):
        return _Story(Heading.UNSEEN, "last tested in {}", (last,))
    if worse := _last_turn_for_the_worse(course, streak):
        return _Story(Heading.BROKE, "it failed before, and got worse between {} and {}", worse)
    if flips:
        return _Story(Heading.BROKE, "last good {}, first bad {}", flips[-1])
    if timeline.are_one_job(first, range(first)):
        return _Story(Heading.ALWAYS)
    return _Story(Heading.ARRIVED, "declined or not tested up to {}, first bad {}", (first - 1, first))


def _last_turn_for_the_worse(course: _Course, streak: list[int]) -> tuple[int, int] | None:
    """Holds each failure against the earlier ones, as a baseline would."""
    turn, accepted = None, course[streak[0]]
    for earlier, run in itertools.pairwise(streak):
        if not covers(accepted, result := course[run]):
            is_milder = is_graver(accepted, result) or (result.is_lesser and not accepted.is_lesser)
            turn, accepted = turn if is_milder else (earlier, run), result
    return turn
