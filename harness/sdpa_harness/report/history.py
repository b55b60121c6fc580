"""Reports across stored runs: when each fault came or went, what lost support, and which workarounds can go.

A guard is such a workaround. A timeline is the runs of one platform and torch build, in order. Each is read as a
table with a row for each check in each run, whose column `check` numbers the distinct checks. A check drifts if it uses
ever more of its error budget.
"""

import enum
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec
import pandas as pd

from sdpa_cases.generate.covering import ABSENT
from sdpa_cases.generate.factors import row_of
from sdpa_harness.guard_specs import specs_of
from sdpa_harness.report.causes import failure_label, format_checks, group_by
from sdpa_harness.report.escaping import code, line, prose
from sdpa_harness.report.grouping import group_results
from sdpa_harness.report.page import PAGE_FILTERS, inline_script
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.report.stored_runs import StoredRun, Text, Timeline, read_table
from sdpa_harness.report.templates import FILTERS, render
from sdpa_harness.results.failures import covers, failure_of, has_worse_status
from sdpa_harness.results.guard_verdicts import GuardVerdict
from sdpa_harness.results.records import EXECUTED, CheckKey, Result, case_of
from sdpa_harness.results.runs import REPORT_FILES

_MAX_COMPARED = 5000  # This many passing checks are enough to find what sets a group of failures apart.
_MIN_DRIFT = 0.1  # Summing gradients in another order changes the error by less than this share of the budget.
_SMOOTHED_RUNS = 3  # To ignore outliers, a long history compares the medians of this many first and last runs.
_SUPPORT_AXES = ["dtype", "head_dim", "mask", "mask_type", "q_layout", "k_layout", "v_layout", "mask_layout"]
_CAN_GO, _KEEP, _UNDECIDED = _ADVICE = ("Can go", "Keep", "No verdict")


class Heading(enum.Enum):
    """The sections of a history, the most important first."""

    BROKE = "Broke, and still broken"
    NEWLY_TESTED = "Newly tested, and broken"
    DECLINED = "Declined, after it had run"
    FLAKY = "Flaky"
    DRIFTING = "Drifting toward the error budget"
    FIXED = "Fixed"
    GUARDS = "Guards"
    UNTESTED = "Not tested since it last failed"
    ALWAYS = "Broken throughout"


class Entry(NamedTuple):
    heading: Heading
    title: str
    lines: list[str]
    timeline: Timeline | None = None
    counts: Sequence[int | None] = ()  # This many checks fail in each run. None means that none was executed.
    executed: Sequence[str] = ()  # This says how many of the checks were executed in each run.
    shares: Sequence[float] = ()  # This is a drifting check's share of its budget in each run.


class History:
    def __init__(self, timelines: Sequence[Timeline]) -> None:
        self.timelines, self.support_tables = timelines, []
        entries, advice = list[Entry](), {}
        for timeline in timelines:  # Only one table is in memory at a time.
            table = read_table(timeline.runs, ["case", "backend", "guard", "status", "ratio", "failure"])
            table["check"] = table.groupby(["case", "backend", "guard"], observed=True, dropna=False).ngroup()
            unguarded = table[table["guard"].isna()]  # A guard changes the call that the kernel gets.
            entries += [*_faults(timeline, table), *_lost_support(timeline, unguarded), *_drifts(timeline, unguarded)]
            if timeline.is_active:
                advice[timeline.title] = _advice_on_guards(timeline, unguarded)
            self.support_tables.append(_support_table(timeline, unguarded))
        groups = group_by([*entries, *_guard_entries(advice)], lambda entry: entry.heading)
        self.entries = {heading: groups[heading] for heading in Heading if heading in groups}
        counts = [f"{len(own):,} {key.value.lower()}" for key, own in self.entries.items() if key is not Heading.GUARDS]
        self.headline = f"Causes: {'; '.join(counts)}." if counts else "No check failed."

    def sections(self, most: int | None = None) -> Iterator[Section]:
        """Each section has at most `most` entries, but the advice on guards is never shortened."""
        for heading, entries in self.entries.items():
            items = [Item(entry.title, entry.lines) for entry in entries]
            if most and len(items) > most and heading is not Heading.GUARDS:
                items[most:] = [Item(f"and {len(items) - most:,} more")]
            yield Section(heading.value, items=items)

    def document(self, file: str | Path) -> str:
        """Returns the text of history.md or history.html. The page's links are relative to the file's folder."""
        file, runs = Path(file), [run for timeline in self.timelines for run in timeline.runs]
        # The Markdown is read in a job's summary, where a relative link leads nowhere.
        urls = {run.path: (file.suffix == ".html" and _report_url(run, file.parent)) or _job_url(run) for run in runs}

        def links(text: str) -> list[tuple[str, str | None]]:
            groups = itertools.groupby(Text(text).parts, lambda part: part[1] and urls[part[1].path])
            return [("".join(words for words, _ in group), url) for url, group in groups]

        filters = FILTERS | PAGE_FILTERS | {"links": links, "linked": lambda text: _markdown(links(text))}
        return render(f"{file.name}.jinja", filters, history=self, script=inline_script("page_text.js"))


def _report_url(run: StoredRun, folder: Path) -> str | None:
    report = Path(run.path, REPORT_FILES["html"])
    return quote(os.fsencode(os.path.relpath(report, folder))) if report.is_file() else None


def _job_url(run: StoredRun) -> str | None:
    """The URL is data from a file. It must be a web address, and no character of it may end a Markdown link."""
    url = run.header.job_url or ""
    return quote(url, safe="%/:?#[]@!$&*+,;=") if re.match("https?://", url, re.IGNORECASE) else None


def _markdown(parts: list[tuple[str, str | None]]) -> str:
    spans = []
    for words, url in parts:
        if words.startswith("rerun: "):
            spans.append(f"rerun: {code(words.removeprefix('rerun: '))}")
        else:  # The spaces beside a link must stay.
            spans.append(f"[{code(words)}]({url})" if url else re.sub(r"\S.*\S|\S", lambda m: prose(m[0]), line(words)))
    return "".join(spans)


class _Trend(NamedTuple):
    """What happened to a check over time. Checks with the same trend and the same failure share an entry."""

    heading: Heading
    template: str = ""
    runs: tuple[int, ...] = ()  # The template is filled with the names of these runs.


def _faults(timeline: Timeline, table: pd.DataFrame) -> Iterator[Entry]:
    """Yields an entry for each group of failures: the newest first, and known issues after others of the same age."""
    has_failed = table["check"].isin(table.loc[table["failure"].notna(), "check"])
    by_check: dict[CheckKey, dict[int, Result]] = defaultdict(dict)
    for run, result in _results(table[has_failed & table["status"].isin(EXECUTED)]):
        if not result.failed_outside_kernel:
            by_check[result.key][run] = result
    never_failed = table[~has_failed & (table["status"] == "pass")].drop_duplicates("check")
    passing = [result for _, result in _results(never_failed[:: 1 + len(never_failed) // _MAX_COMPARED])]
    trends: dict[_Trend, list[Result]] = defaultdict(list)
    for by_run in by_check.values():
        if failures := [result for result in by_run.values() if result.is_wrong]:
            trends[_trend(timeline, by_run, failures[-1])].append(failures[-1])
    unfixed = {failure_of(each) for trend in trends if trend.heading is not Heading.FIXED for each in trends[trend]}
    for trend in sorted(trends, key=lambda trend: -max(trend.runs, default=0)):
        for group in sorted(group_results(trends[trend], passing), key=lambda group: bool(group.example.known)):
            example, members = group.example, [by_check[each.key] for each in group.members]
            lines: list[str] = [timeline.phrase(trend.template, *trend.runs)] if trend.template else []
            if len(trend.runs) > 1:
                lines.append(timeline.describe_changes(*trend.runs[:2]))
            if trend.heading is Heading.FIXED and failure_of(example) in unfixed:
                lines.append("only these were seen to pass; other checks have failed in this way too")
            elif trend.heading is not Heading.FIXED and not example.known:
                lines.append(f"rerun: {example.rerun or timeline.runs[-1].header.command(example)}")
            states = [[each[run].is_wrong for each in members if run in each] for run in range(len(timeline.runs))]
            title = f"{timeline.title}: {group.title(failure_label(example))}: {format_checks(len(members))}"
            executed = [f"{len(row):,} of {format_checks(len(members))} ran" for row in states]
            yield Entry(trend.heading, title, lines, timeline, [sum(row) if row else None for row in states], executed)


def _results(rows: pd.DataFrame) -> Iterator[tuple[int, Result]]:
    columns = (rows[name] for name in ("run", "failure", "case", "backend", "guard"))
    for run, failure, case, backend, guard in zip(*columns, strict=True):
        passed = Result(case=case, backend=backend, guard=guard if isinstance(guard, str) else None, status="pass")
        yield run, msgspec.json.decode(failure, type=Result) if isinstance(failure, str) else passed


def _trend(timeline: Timeline, by_run: dict[int, Result], latest_failure: Result) -> _Trend:
    """`by_run` has a check's result in each run in which it passed or failed."""
    first, last = min(by_run), max(by_run)
    flips = [(old, new) for old, new in itertools.pairwise(by_run) if by_run[old].is_wrong != by_run[new].is_wrong]
    is_broken = by_run[last].is_wrong
    since_last_flip = [run for run in by_run if not flips or run >= flips[-1][1]]
    is_unsteady = len(flips) > 3 or any(each.kind == "not_reproduced" for each in latest_failure.findings)
    if len(flips) == 3 and not is_broken:  # Three flips are believable if the environment changed at each of them.
        is_unsteady |= not all(timeline.changes(*flip) for flip in flips)
    if is_unsteady and not (is_broken and len(since_last_flip) > 1):  # A fault that has stayed for two runs is real.
        return _Trend(Heading.FLAKY)
    if not is_broken and len(flips) > 1:
        return _Trend(Heading.FIXED, "last bad {}, first good {}; it came between {} and {}", flips[-1] + flips[-2])
    if not is_broken:
        return _Trend(Heading.FIXED, "last bad {}, first good {}", flips[-1])
    if not timeline.is_current(last):
        return _Trend(Heading.UNTESTED, "last tested in {}", (last,))
    if worsened := _last_worsening(by_run, since_last_flip):
        return _Trend(Heading.BROKE, "it failed before, and got worse between {} and {}", worsened)
    if flips:
        return _Trend(Heading.BROKE, "last good {}, first bad {}", flips[-1])
    if timeline.are_parts_of_one_job(first, range(first)):
        return _Trend(Heading.ALWAYS)
    return _Trend(Heading.NEWLY_TESTED, "declined or not tested up to {}, first bad {}", (first - 1, first))


def _last_worsening(by_run: dict[int, Result], runs: list[int]) -> tuple[int, int] | None:
    """Compares each failure with the earlier ones as a baseline would. Returns the runs around the last worsening."""
    worsened, accepted = None, by_run[runs[0]]
    for earlier, later in itertools.pairwise(runs):
        result = by_run[later]
        if not covers(accepted, result):
            if not (has_worse_status(accepted, result) or (result.is_less_severe and not accepted.is_less_severe)):
                worsened = (earlier, later)
            accepted = result
    return worsened


def _rerun_line(timeline: Timeline, run: int, case: str, backend: object) -> str:
    check = Result(case=case, backend=str(backend), guard=None, status="pass")
    return f"rerun: {timeline.runs[run].header.command(check)}"


def _lost_support(timeline: Timeline, table: pd.DataFrame) -> Iterator[Entry]:
    last_executed = table[table["status"].isin(EXECUTED)].groupby("check")["run"].max().rename("executed")
    declined = table[table["status"] == "unsupported"].join(last_executed, on="check", how="inner")
    lost = declined[declined["run"] > declined["executed"]].drop_duplicates("check")
    for (backend, *_), group in lost.groupby(["backend", "executed", "run"], observed=True):
        before, after = int(group["executed"].iloc[0]), int(group["run"].iloc[0])
        lines: list[str] = [timeline.phrase("last run in {}, declined in {}", before, after)]
        rerun = _rerun_line(timeline, after, min(group["case"], key=len), backend)
        lines += [timeline.describe_changes(before, after), rerun]
        yield Entry(Heading.DECLINED, f"{timeline.title}: {backend} declines {format_checks(len(group))}", lines)


def _drifts(timeline: Timeline, table: pd.DataFrame) -> Iterator[Entry]:
    latest = table[table["status"].isin(EXECUTED)].drop_duplicates("check", keep="last").set_index("check")
    passes = table[(table["status"] == "pass") & table["ratio"].notna()]
    by_check = passes.groupby("check")
    is_long = by_check.size() >= 2 * _SMOOTHED_RUNS
    then = by_check.head(_SMOOTHED_RUNS).groupby("check")["ratio"].median().where(is_long, by_check["ratio"].first())
    now = by_check.tail(_SMOOTHED_RUNS).groupby("check")["ratio"].median().where(is_long, by_check["ratio"].last())
    # A check drifts if its error has doubled, or has moved more than halfway to its budget.
    drifting = now[(now > then + _MIN_DRIFT) & ((now > 2 * then) | (now > (1 + then) / 2))]
    still_passing = latest[latest.index.isin(drifting.index) & (latest["status"] == "pass")]
    for backend, group in still_passing.groupby("backend", observed=True):
        worst = int(group.index[int(now[group.index].argmax())])
        shares = passes[passes["check"] == worst].set_index("run")["ratio"]
        after = int(shares.index[int(shares.diff().argmax())])
        before = int(shares.index[shares.index < after][-1])
        dtypes = ", ".join(sorted({case_of(case).problem.dtype for case in group["case"]}))
        title = f"{timeline.title}: {backend}: {format_checks(len(group))} in {dtypes}"
        title += f", the worst from {then[worst]:.0%} to {now[worst]:.0%} of its budget"
        lines: list[str] = [timeline.phrase("most between {} and {}", before, after)]
        lines += [timeline.describe_changes(before, after), _rerun_line(timeline, -1, group["case"][worst], backend)]
        yield Entry(Heading.DRIFTING, title, lines, timeline, shares=shares.reindex(range(len(timeline.runs))).tolist())


def _support_table(timeline: Timeline, table: pd.DataFrame) -> Section:
    """Counts what each backend executed with the torch of the newest finished run, by each check's latest result."""
    runs = range(len(timeline.runs))
    torch = timeline.torch(max(runs, key=lambda run: (timeline.runs[run].header.complete, run)))
    table = table[table["run"].isin([run for run in runs if timeline.torch(run) == torch])]
    table = table[table["status"] != "out_of_memory"].drop_duplicates("check", keep="last")
    # An invalid call is meant to be refused, an empty one reaches no kernel, and a model makes many calls.
    cases = [case for case in map(case_of, table["case"].unique()) if not case.problem.is_model]
    valid = [case for case in cases if case.problem.invalid == "none" and not case.problem.is_empty]
    axes = pd.DataFrame(map(row_of, valid), index=[case.id for case in valid], columns=_SUPPORT_AXES)
    table = table.assign(executed=table["status"] != "unsupported", wrong=table["failure"].notna())
    table = table.astype({"case": str}).join(axes, on="case", how="inner")
    backends, rows = sorted(table["backend"].unique()), []
    for axis in _SUPPORT_AXES:
        for value in sorted(set(table[axis]) - {ABSENT}, key=lambda text: (int(text) if text.isdecimal() else 0, text)):
            group = table[table[axis] == value]
            rows.append([axis, value, *(_support_cell(group[group["backend"] == name]) for name in backends)])
    return Section(f"Cases executed on {timeline.title}, with torch {torch}", ["axis", "value", *backends], rows)


def _support_cell(checks: pd.DataFrame) -> str:
    wrong = f" ({checks['wrong'].sum():,} wrong)" if checks["wrong"].any() else ""
    return f"{checks['executed'].sum():,} of {len(checks):,}{wrong}" if len(checks) else "-"


class _Advice(NamedTuple):
    action: str
    reason: str
    untested_kernel: str | None = None  # The guard was written for this kernel, and the newest runs lack it.


def _advice_on_guards(timeline: Timeline, table: pd.DataFrame) -> dict[str, _Advice]:
    latest = table[table["status"].isin(EXECUTED)].drop_duplicates("check", keep="last")
    last_pass = latest[latest["status"] == "pass"].set_index(["case", "backend"])["run"].to_dict()
    verdicts = [(at, verdict) for at, run in enumerate(timeline.runs) for verdict in run.guards]
    by_guard = group_by(verdicts, lambda pair: pair[1].guard)
    return {guard: _advise(timeline, own, last_pass) for guard, own in by_guard.items()}


def _advise(timeline: Timeline, verdicts: list[tuple[int, GuardVerdict]], last_pass: dict[Any, int]) -> _Advice:
    """Advises on one guard, from its verdict in each run. `last_pass` has the last run of each unguarded pass."""
    helped = [(at, each, case) for at, each in verdicts for case in (*each.fixes, *each.enables)]
    # A check relies on the guard unless it has since passed unguarded, and has not failed again.
    if relying := [(at, each) for at, each, case in helped if last_pass.get((case, each.backend), -1) < at]:
        reason = "needed" if any(each.fixes for _, each in relying) else "needed only for declined calls"
        last = relying[-1][0]
        if not timeline.is_current(last):
            reason = Text(reason, timeline.phrase(" (last seen in {})", last))
        return _Advice(_KEEP, reason)
    current = {at for at in range(len(timeline.runs)) if timeline.is_current(at)}
    newest = [(at, each) for at, each in verdicts if at in current]
    if not any(each.pairs for _, each in newest):
        word = "idle" if any(each.word == "idle" for _, each in newest) else "untested"
        return _Advice(_UNDECIDED, f"{word} in the newest run")
    if any(each.is_in_doubt for _, each in newest):
        return _Advice(_UNDECIDED, "inconclusive")
    if any(each.is_ineffective or each.word == "ineffective" for _, each in newest):
        return _Advice(_UNDECIDED, "ineffective")
    since = [at for at, each in verdicts if helped and at > helped[-1][0] and each.pairs]
    reason = timeline.phrase("not needed since {}", since[0]) if since else "not needed in any run"
    if any(each.breaks for _, each in newest):
        reason = Text(reason, " (harmful)")
    untested = [timeline.runs[at].untested_kernels for at, _ in newest]
    parts = [spec.name for spec in specs_of(newest[0][1].guard) if all(spec.name in each for each in untested)]
    return _Advice(_CAN_GO, reason, untested[0][parts[0]] if parts else None)


def _guard_entries(by_timeline: dict[str, dict[str, _Advice]]) -> Iterator[Entry]:
    """Joins the advice of all active timelines. Guards with the same advice share an entry."""
    guards: dict[tuple[str, Text], list[str]] = defaultdict(list)
    for guard in sorted({guard for own in by_timeline.values() for guard in own}):
        advice = {title: own.get(guard, _Advice(_UNDECIDED, "untested")) for title, own in by_timeline.items()}
        actions, _, untested_kernels = zip(*advice.values(), strict=True)
        by_reason: dict[str, list[str]] = defaultdict(list)
        for title, each in sorted(advice.items(), key=lambda item: item[1].action != _KEEP):
            by_reason[each.reason].append(title)
        parts = [part for reason, own in by_reason.items() for part in ("; ", reason, f" on {' and '.join(own)}")]
        text = Text(*parts[1:])
        if all(untested_kernels):
            text = Text(text, f", but it was written for {untested_kernels[0]}, which did not run")
            guards[_UNDECIDED, text].append(guard)
        elif set(actions) == {_CAN_GO}:
            guards[_CAN_GO, Text(text, "; this says nothing of other platforms")].append(guard)
        else:
            guards[_KEEP if _KEEP in actions else _UNDECIDED, text].append(guard)
    for action, text in sorted(guards, key=lambda pair: _ADVICE.index(pair[0])):
        yield Entry(Heading.GUARDS, Text(f"{action}: {', '.join(guards[action, text])}: ", text), [])
