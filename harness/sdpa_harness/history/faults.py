"""Tells when each fault came and went. Each check is followed by itself, and those with one story form a cause."""

import enum
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import pandas as pd

from sdpa_harness.history.timelines import Timeline
from sdpa_harness.report.examples import checks, failure_label, failure_lines
from sdpa_harness.report.grouping import group_results
from sdpa_harness.results.failures import covers, failure_of, is_graver
from sdpa_harness.results.records import Result

_MAX_COMPARED = 5000  # This many passing checks are enough to find what sets a cause apart.


class Heading(enum.Enum):
    """What a history tells, from the most pressing."""

    BROKE = "Broke, and still broken"
    GREW = "Grew worse"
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
    lines: list[str]  # The terminal shows these too.
    details: Sequence[str] = ()
    timeline: Timeline | None = None
    counts: Sequence[int | None] = ()  # So many checks are bad in each run. None stands for no evidence.
    shares: Sequence[float] = ()  # This is a drifting check's share of its budget in each run.


class _Story(NamedTuple):
    heading: Heading
    runs: tuple[int, ...]  # These are the runs that its words name.
    known: str | None
    symptom: str


def fault_entries(timeline: Timeline, table: pd.DataFrame) -> list[Entry]:
    """The newest stories come first, and among them those that nobody has explained."""
    rows = table[table["check"].isin(table.loc[table["failure"].notna(), "check"])]
    rows = rows[rows["failure"].notna() | (rows["status"] == "pass")]
    seen: dict[int, dict[int, Result | None]] = defaultdict(dict)  # For each check and run, None stands for a pass.
    for check, run, text in zip(rows["check"], rows["run"], rows["failure"], strict=True):
        result = msgspec.json.decode(text, type=Result) if isinstance(text, str) else None
        if not (result and result.is_unjudged):
            seen[check][run] = result
    stories: dict[_Story, list[tuple[Result, dict[int, bool]]]] = defaultdict(list)
    for results in seen.values():
        for story, latest, trace in _stories(timeline, results):
            stories[story].append((latest, trace))
    passed = table.loc[(table["status"] == "pass") & ~table["check"].isin(seen), ["case", "backend", "guard"]]
    passed = passed.drop_duplicates().astype(object)
    sample = passed.where(passed.notna(), None)[:: 1 + len(passed) // _MAX_COMPARED].itertuples(index=False)
    passing = [Result(case=case, backend=backend, guard=guard, status="pass") for case, backend, guard in sample]
    unfixed = {(story.known, story.symptom) for story in stories if story.heading is not Heading.FIXED}
    entries = []
    for story in sorted(
        stories, key=lambda story: (bool(story.known), -max(story.runs, default=0), -len(stories[story]))
    ):
        traces = {latest.key: trace for latest, trace in stories[story]}
        for group in group_results(
            [latest for latest, _ in stories[story]], [] if story.known else passing, lambda _: 0
        ):
            example, own = group.example, [traces[each.key] for each in group.members]
            label = f"known issue {story.known}" if story.known else failure_label(example)
            header = timeline.runs[max(run for run, bad in traces[example.key].items() if bad)].header
            lines, command = _words(timeline, story), f"rerun: {example.rerun or header.command(example)}"
            if story.heading is Heading.FIXED and (story.known, story.symptom) in unfixed:
                lines.append("only these were seen to pass; other checks have failed in this way too")
            note = header.issues[story.known].description if story.known in header.issues else []
            is_urgent = story.heading in (Heading.BROKE, Heading.GREW, Heading.ARRIVED) and not story.known
            details = [*note, *failure_lines(example)[:1], *([] if is_urgent else [command])]
            states = [[trace[run] for trace in own if run in trace] for run in range(len(timeline.runs))]
            title = f"{timeline.title}: {group.title}: {label}: {checks(len(own))}"
            counts = [sum(each) if each else None for each in states]
            entries.append(
                Entry(story.heading, title, lines + ([command] if is_urgent else []), details, timeline, counts)
            )
    return entries


def _stories(timeline: Timeline, results: dict[int, Result | None]) -> Iterator[tuple[_Story, Result, dict[int, bool]]]:
    """Yields, for each way in which one check has failed, its story, its latest failure, and the runs that were bad."""
    symptoms = {run: failure.symptom for run, result in results.items() if result and (failure := failure_of(result))}
    for symptom in dict.fromkeys(symptoms.values()):
        bad = {run: result for run, result in results.items() if result and symptoms[run] == symptom}
        latest, trace = bad[max(bad)], {}
        for run, other in results.items():
            # Another failure may hide this one. Before it came, only a graver one can have.
            is_right = other is None or (other.is_lesser and not latest.is_lesser)
            was_milder = other and run < min(bad) and not (is_graver(other, latest) or latest.is_lesser)
            if run in bad or is_right or was_milder:
                trace[run] = run in bad
        flips = [(run, later) for run, later in itertools.pairwise(trace) if trace[run] != trace[later]]
        came = next((flip for flip in reversed(flips) if trace[flip[1]]), None)
        streak = [run for run in bad if came is None or run >= came[1]]
        known = next((bad[run].known for run in reversed(streak) if bad[run].known), None)
        heading, runs = _heading(timeline, bad, flips, came, streak)
        yield _Story(heading, runs, known, "" if known else symptom), latest, trace


def _heading(
    timeline: Timeline,
    bad: dict[int, Result],
    flips: list[tuple[int, int]],
    came: tuple[int, int] | None,
    streak: list[int],
) -> tuple[Heading, tuple[int, ...]]:
    first, last = streak[0], streak[-1]
    has_gone = bool(flips) and flips[-1] != came
    is_unexplained = not all(timeline.changes(*flip) for flip in flips)
    flickers = (len(flips) > 3 and (has_gone or first == last)) or (len(flips) == 3 and has_gone and is_unexplained)
    if flickers or all(any(each.kind == "not_reproduced" for each in bad[run].findings) for run in streak):
        return Heading.FLAKY, ()
    if has_gone:
        return Heading.FIXED, (*flips[-1], *(came or ()))
    if not (timeline.is_still_run and timeline.are_one_job(last, range(last + 1, len(timeline.runs)))):
        return Heading.UNSEEN, (last,)
    if came:
        return Heading.BROKE, came
    if not covers(bad[first], bad[last]):
        return Heading.GREW, next(pair for pair in itertools.pairwise(streak) if not covers(bad[first], bad[pair[1]]))
    return (Heading.ALWAYS, ()) if timeline.are_one_job(first, range(first)) else (Heading.ARRIVED, (first - 1, first))


def _words(timeline: Timeline, story: _Story) -> list[str]:
    words = {
        Heading.BROKE: "last good {}, first bad {}",
        Heading.GREW: "between {} and {}",
        Heading.ARRIVED: "declined or not tested up to {}, first bad {}",
        Heading.FIXED: "last bad {}, first good {}" + ("; it came between {} and {}" if story.runs[2:] else ""),
        Heading.UNSEEN: "last tested in {}",
    }
    lines = [words[story.heading].format(*(timeline.names[run] for run in story.runs))] if story.runs else []
    return lines + ([timeline.changed(*story.runs[:2])] if story.runs[1:] else [])
