"""Tells when each fault came and went. Each check is followed by itself, and those with one story form a cause.

Tells what each backend takes, what it has stopped taking, and where its passes drift toward the budget.

Tells whether each guard can go. That rests on the newest runs of each timeline that is still being run.

Gathers a history, and renders it for the terminal, as Markdown, and as one page that works offline.
"""

import enum
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import pandas as pd

from sdpa_cases.coverage.factors import row_of
from sdpa_cases.coverage.space import ABSENT
from sdpa_cases.kinds import ModelProblem
from sdpa_harness.report.causes import checks, failure_label
from sdpa_harness.report.formats import FILTERS
from sdpa_harness.report.grouping import group_results
from sdpa_harness.report.page import PAGE_FILTERS
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.report.stored_runs import table_of
from sdpa_harness.report.templates import render
from sdpa_harness.report.timelines import Timeline
from sdpa_harness.results.failures import covers, failure_of, is_graver
from sdpa_harness.results.guard_verdicts import GuardVerdict
from sdpa_harness.results.records import EXECUTED, CheckKey, Result, case_of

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


_FACTORS = ["dtype", "head_dim", "mask", "mask_type", "q_layout", "k_layout", "v_layout", "mask_layout"]
_LEAST_STEP = 0.1  # Gradients that are summed in another order move by less of the budget.
_SMOOTHED_RUNS = 3  # With twice as many runs, each end is their median, so that one odd night is no drift.


def _rerun(timeline: Timeline, run: int, case: str, backend: object) -> str:
    check = Result(case=case, backend=str(backend), guard=None, status="pass")
    return f"rerun: {timeline.runs[run].header.command(check)}"


def losses(timeline: Timeline, plain: pd.DataFrame) -> Iterator[Entry]:
    """`plain` has the unguarded checks, since a guard changes what the kernel gets."""
    last_taken = plain[plain["status"].isin(EXECUTED)].groupby("check")["run"].max().rename("taken")
    declined = plain[plain["status"] == "unsupported"].join(last_taken, on="check", how="inner")
    lost = declined[declined["run"] > declined["taken"]].drop_duplicates("check")
    for (backend, *_), group in lost.groupby(["backend", "taken", "run"], observed=True):
        before, after = int(group["taken"].iloc[0]), int(group["run"].iloc[0])
        runs = f"last run in {timeline.names[before]}, declined in {timeline.names[after]}"
        lines = [runs, timeline.changed(before, after), _rerun(timeline, after, min(group["case"], key=len), backend)]
        yield Entry(Heading.DECLINED, f"{timeline.title}: {backend} declines {checks(len(group))}", lines)


def drifts(timeline: Timeline, plain: pd.DataFrame) -> Iterator[Entry]:
    latest = plain[plain["status"].isin(EXECUTED)].drop_duplicates("check", keep="last").set_index("check")
    passes = plain[(plain["status"] == "pass") & plain["ratio"].notna()]
    by_check = passes.groupby("check")
    is_long = by_check.size() >= 2 * _SMOOTHED_RUNS
    then = by_check.head(_SMOOTHED_RUNS).groupby("check")["ratio"].median().where(is_long, by_check["ratio"].first())
    now = by_check.tail(_SMOOTHED_RUNS).groupby("check")["ratio"].median().where(is_long, by_check["ratio"].last())
    # The share has doubled, or has used up half of the room that was left.
    drifting = now[(now > then + _LEAST_STEP) & ((now > 2 * then) | (now > (1 + then) / 2))]
    still_passing = latest[latest.index.isin(drifting.index) & (latest["status"] == "pass")]
    for backend, group in still_passing.groupby("backend", observed=True):
        worst = int(group.index[int(now[group.index].argmax())])
        shares = passes[passes["check"] == worst].set_index("run")["ratio"]
        after = int(shares.index[int(shares.diff().argmax())])
        before = int(shares.index[shares.index < after][-1])
        dtypes = ", ".join(sorted({case_of(case).problem.dtype for case in group["case"]}))
        title = f"{timeline.title}: {backend}: {checks(len(group))} in {dtypes}"
        title += f", the worst from {then[worst]:.0%} to {now[worst]:.0%} of its budget"
        lines = [f"most between {timeline.names[before]} and {timeline.names[after]}", timeline.changed(before, after)]
        lines.append(_rerun(timeline, -1, group["case"][worst], backend))
        yield Entry(Heading.DRIFTING, title, lines, timeline, shares=shares.reindex(range(len(timeline.runs))).tolist())


def matrix(timeline: Timeline, plain: pd.DataFrame) -> Section:
    """Describes the torch of the newest finished run, by each check's latest result with it."""
    runs = range(len(timeline.runs))
    torch = timeline.torch(max(runs, key=lambda run: (timeline.runs[run].header.complete, run)))
    own = plain[plain["run"].isin([run for run in runs if timeline.torch(run) == torch])]
    own = own[own["status"] != "out_of_memory"].drop_duplicates("check", keep="last")
    # An invalid call is meant to be refused, an empty one reaches no kernel, and a model makes many calls.
    cases = [case for case in map(case_of, own["case"].unique()) if not isinstance(case.problem, ModelProblem)]
    valid = [case for case in cases if case.problem.invalid == "none" and not case.problem.is_empty]
    levels = pd.DataFrame(map(row_of, valid), index=[case.id for case in valid], columns=_FACTORS)
    own = own.assign(taken=own["status"] != "unsupported", wrong=own["failure"].notna(), case=own["case"].astype(str))
    own, rows = own.join(levels, on="case", how="inner"), []
    backends = sorted(own["backend"].unique())
    for factor in _FACTORS:
        values = sorted(set(own[factor]) - {ABSENT}, key=lambda value: (int(value) if value.isdecimal() else 0, value))
        for value, group in ((value, own[own[factor] == value]) for value in values):
            rows.append([factor, value, *(_tally(group[group["backend"] == name]) for name in backends)])
    return Section(f"Cases taken on {timeline.title}, with torch {torch}", ["axis", "value", *backends], rows)


def _tally(offered: pd.DataFrame) -> str:
    wrong = f" ({offered['wrong'].sum():,} wrong)" if offered["wrong"].any() else ""
    return f"{offered['taken'].sum():,} of {len(offered):,}{wrong}" if len(offered) else "-"


_CAN_GO, _KEEP, _UNDECIDED = _ADVICE = ("Can go", "Keep", "No verdict")


class Need(NamedTuple):
    advice: str
    words: str
    purpose: str | None = None  # The guard was written for this kernel, which the newest runs did not try it on.


def needs(timeline: Timeline, table: pd.DataFrame) -> dict[str, Need]:
    latest = table[table["guard"].isna() & table["status"].isin(EXECUTED)].drop_duplicates("check", keep="last")
    last_pass = latest[latest["status"] == "pass"].set_index(["case", "backend"])["run"].to_dict()
    verdicts: dict[str, list[tuple[int, GuardVerdict]]] = {}
    for at, run in enumerate(timeline.runs):
        for each in run.guards:
            verdicts.setdefault(each.guard, []).append((at, each))
    return {guard: _need(timeline, own, last_pass) for guard, own in verdicts.items()}


def _need(timeline: Timeline, verdicts: list[tuple[int, GuardVerdict]], last_pass: dict[Any, int]) -> Need:
    helped = [(at, each, case) for at, each in verdicts for case in (*each.mends, *each.enables)]
    # A check relies on the guard unless it has passed without it since, and has not failed again.
    if relying := [(at, each) for at, each, case in helped if last_pass.get((case, each.backend), -1) < at]:
        words = "needed" if any(each.mends for _, each in relying) else "needed only for declined calls"
        last = relying[-1][0]
        return Need(_KEEP, words if timeline.is_current(last) else f"{words} (last seen in {timeline.names[last]})")
    newest = [(at, each) for at, each in verdicts if timeline.is_current(at)]
    if not any(each.pairs for _, each in newest):
        return Need(_UNDECIDED, "untested in the newest run")
    if any(each.is_in_doubt for _, each in newest):
        return Need(_UNDECIDED, "inconclusive")
    if any(each.is_ineffective or each.word == "ineffective" for _, each in newest):
        return Need(_UNDECIDED, "ineffective")
    since = [at for at, each in verdicts if helped and at > helped[-1][0] and each.pairs]
    words = f"not needed since {timeline.names[since[0]]}" if since else "not needed in any run"
    purposes = [timeline.runs[at].untested_purposes for at, _ in newest]
    untried = (purposes[0][part] for part in newest[0][1].guard.split("+") if all(part in each for each in purposes))
    return Need(_CAN_GO, words + (" (harmful)" if any(each.breaks for _, each in newest) else ""), next(untried, None))


def guard_entries(found: dict[str, dict[str, Need]]) -> list[Entry]:
    """`found` has the needs of each timeline that is still being run. Guards with the same advice share an entry."""
    alike: dict[tuple[str, str], list[str]] = {}
    for guard in sorted({guard for own in found.values() for guard in own}):
        everywhere = {title: own.get(guard, Need(_UNDECIDED, "untested")) for title, own in found.items()}
        advices, _, purposes = zip(*everywhere.values(), strict=True)
        advice = _KEEP if _KEEP in advices else _UNDECIDED if _UNDECIDED in advices or all(purposes) else _CAN_GO
        places: dict[str, list[str]] = {}
        for title in sorted(everywhere, key=lambda title: everywhere[title].advice != _KEEP):
            places.setdefault(everywhere[title].words, []).append(title)
        words = "; ".join(f"{state} on {' and '.join(titles)}" for state, titles in places.items())
        words += f", but it was written for {purposes[0]}, which did not run" if all(purposes) else ""
        words += "; this says nothing of other platforms" if advice == _CAN_GO else ""
        alike.setdefault((advice, words), []).append(guard)
    ordered = sorted(alike, key=lambda pair: _ADVICE.index(pair[0]))
    return [Entry(Heading.GUARDS, f"{pair[0]}: {', '.join(alike[pair])}: {pair[1]}", []) for pair in ordered]


class History:
    def __init__(self, timelines: Sequence[Timeline]) -> None:
        self.timelines, self.matrices = timelines, []
        entries, found_needs = list[Entry](), {}
        for timeline in timelines:  # Only one is in memory at a time.
            table = table_of(timeline.runs, ["case", "backend", "guard", "status", "ratio", "failure"])
            table["check"] = table.groupby(["case", "backend", "guard"], observed=True, dropna=False).ngroup()
            plain = table[table["guard"].isna()]
            entries += fault_entries(timeline, table)
            entries += [*losses(timeline, plain), *drifts(timeline, plain)]
            if timeline.is_still_run:
                found_needs[timeline.title] = needs(timeline, table)
            self.matrices.append(matrix(timeline, plain))
        entries += guard_entries(found_needs)
        self.topics = {each: own for each in Heading if (own := [entry for entry in entries if entry.heading is each])}
        counts = [f"{len(own):,} {key.value.lower()}" for key, own in self.topics.items() if key is not Heading.GUARDS]
        self.headline = f"Causes: {'; '.join(counts)}." if counts else "No check failed."

    def sections(self, most: int | None = None) -> list[Section]:
        """Each has at most so many entries. The advice on guards is never cut."""
        sections = []
        for heading, entries in self.topics.items():
            shown = entries[: None if heading is Heading.GUARDS else most]
            rest = [Item(f"and {len(entries) - len(shown):,} more")] if len(shown) < len(entries) else []
            sections.append(Section(heading.value, items=[*(Item(each.title, each.lines) for each in shown), *rest]))
        return sections

    def document(self, name: str) -> str:
        return render(f"{name}.jinja", FILTERS | PAGE_FILTERS, history=self)
