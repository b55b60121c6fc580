"""Tells what each backend takes, what it has stopped taking, and where its passes drift toward the budget."""

from collections.abc import Iterator

import pandas as pd

from sdpa_cases.coverage.factors import row_of
from sdpa_cases.coverage.space import ABSENT
from sdpa_cases.kinds.model import ModelProblem
from sdpa_harness.history.faults import Entry, Heading
from sdpa_harness.history.timelines import Timeline
from sdpa_harness.report.examples import checks
from sdpa_harness.report.sections import Section
from sdpa_harness.results.records import EXECUTED, Result, case_of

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
