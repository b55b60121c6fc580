"""Builds the report's sections on guards (workarounds that wrap SDPA) and patches (which act on a model)."""

import math
from collections.abc import Iterator

from sdpa_harness.guard_specs import specs_of
from sdpa_harness.origins import origin_of
from sdpa_harness.report.causes import format_checks, group_by
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.results.guard_verdicts import GuardVerdict, untested_target_kernels
from sdpa_harness.results.judge import Judgement
from sdpa_harness.results.records import EXECUTED, Cost, Result, case_of, family_of

_COLUMNS = ("guard", "backend", "verdict", "pairs", "fixes", "enables", "misses", "breaks", "moves", "changes")
_LEGEND = (
    "pairs are checks with the guard off and on; it fixes or misses those that fail without it, enables those that"
    " do not run without it, breaks those that pass, moves some to another kernel, and changes the bits of some"
    " right outputs"
)
_EFFECTS = {
    "wrong": "changes what the model computes",
    "rounding": "changes the model's results within rounding",
    "equal": "leaves the model's results equal, bit for bit",
}
_FEW_GUARDS = 2  # With at most this many guards, the user has chosen them by name and wants the whole table.
_NARROW = 0.2  # A range of added time is always shown if it spans at most this share of the unguarded time.


def guards_section(judgement: Judgement) -> Section:
    header, rows, unlisted = judgement.run.header, [], dict[tuple[str, str], list[str]]()
    is_timed = any(cost.seconds for each in judgement.guards for cost in each.costs)
    cost_columns = {"added time": _added_time} if is_timed else {}
    cost_columns["added memory"] = lambda cost: f"{cost.added_bytes / 2**20:+,.2f} MB"
    for each in judgement.guards:
        if each.pairs or each.idle or (each.word == "idle" and _has_few_guards(judgement)):
            word = f"{each.word} on {header.environment.platform}" if each.word == "not needed" else each.word
            counts = (
                each.pairs,
                len(each.fixes),
                len(each.enables),
                each.misses,
                each.breaks,
                each.moves,
                each.changes,
            )
            cost = Cost.total(each.costs)
            cost_cells = [describe(cost) if cost else "-" for describe in cost_columns.values()]
            rows.append([each.guard, each.backend, word, *(f"{count:,}" for count in counts), *cost_cells])
        elif each.word == "idle" or _has_few_guards(judgement) or not origin_of(each.backend).is_users_code:
            unlisted.setdefault((each.word, each.backend), []).append(each.guard)
    notes = [*_notes(judgement), Item(_LEGEND)] if rows else []
    for (word, backend), guards in unlisted.items():
        notes.append(Item(f"{word} on {backend}, which ran no call that it alters: {', '.join(guards)}"))
    title = f"Guards, on the suite {header.suite}" if header.suite else "Guards, on the chosen cases"
    return Section(title, [*_COLUMNS, *cost_columns], rows, notes)


def _has_few_guards(judgement: Judgement) -> bool:
    return len(judgement.run.header.guards) <= _FEW_GUARDS or bool(judgement.run.header.patches)


def _added_time(cost: Cost) -> str:
    """Formats the range of added time. It is noise, shown as "-", unless narrow or within a factor of two."""
    if not (cost.seconds and cost.added_range):
        return "-"
    low, high = (end / cost.seconds for end in cost.added_range)
    if low <= -1 or high - low > max(_NARROW, min(abs(low), abs(high))):  # No guard saves more than the whole call.
        return "-"
    return f"{round(100 * low):+,}% to {round(100 * high):+,}%"


def brief_guards_section(judgement: Judgement) -> Section:
    """Gives the whole table if the run has few guards. Otherwise each guard that changes a check has a line."""
    if _has_few_guards(judgement):
        return guards_section(judgement)
    effective = [each for each in judgement.guards if each.fixes or each.enables or each.breaks]
    by_verdict = group_by(sorted(effective, key=lambda each: -len(each.fixes)), lambda each: (each.guard, each.word))
    items = []
    for (guard, word), verdicts in by_verdict.items():
        line = f"{guard} is {word} on {', '.join(each.backend for each in verdicts)}: it fixes "
        line += format_checks(sum(len(each.fixes) for each in verdicts))
        if enabled := sum(len(each.enables) for each in verdicts):
            line += f", lets {enabled:,} declined ones run"
        items.append(Item(f"{line} and breaks {sum(each.breaks for each in verdicts):,}"))
    listed = {guard for guard, _ in by_verdict}
    if others := dict.fromkeys(each.guard for each in judgement.guards if each.pairs and each.guard not in listed):
        items.append(Item(f"no effect on {judgement.run.header.environment.platform}: {', '.join(others)}"))
    return Section("Guards", items=items + _notes(judgement))


def _notes(judgement: Judgement) -> list[Item]:
    """Says of each guard that the user has written or chosen where it was idle, and what it does to results."""
    header, items = judgement.run.header, []
    for guard, verdicts in group_by(judgement.guards, lambda each: each.guard).items():
        if len(header.guards) <= _FEW_GUARDS or any(spec.is_users_code for spec in specs_of(guard)):
            guarded = [result for result in judgement.run.results if result.guard == guard]
            items += [*_idle_notes(judgement, verdicts, guarded), *_effect_notes(verdicts, guarded)]
    return items + _caveats(judgement)


def _idle_notes(judgement: Judgement, verdicts: list[GuardVerdict], guarded: list[Result]) -> Iterator[Item]:
    backends, guard = [each.backend for each in verdicts if each.word == "idle"], verdicts[0].guard
    idle = [result for result in guarded if result.idle]
    if backends:
        advice = "it changed no call, which is no advice to keep it or to drop it"
        yield Item(f"{guard} is idle on {', '.join(backends)}: {advice}")
        cases, states = {result.case for result in guarded}, dict[str, list[str]]()
        ran = [each for each in judgement.run.results if each.guard is None and each.status in EXECUTED]
        for backend in backends:
            own = [each for each in ran if each.backend == backend and (each.case in cases or not cases)]
            wrong = sum(each.is_wrong for each in own)
            state = f"{wrong:,} of {format_checks(len(own))} failed" if wrong else "every check passed"
            states.setdefault(state, []).append(backend)
        yield Item("without it, " + "; ".join(f"{state} on {', '.join(names)}" for state, names in states.items()))
    elif count := sum(each.idle for each in verdicts):
        yield Item(f"{guard} was idle in {format_checks(count)}, which are no pairs")
    if idle and (backends or any(each.idle for each in verdicts)):
        scores = max(map(_largest_scores, idle))
        size = f"{scores:,} scores ({4 * scores / 2**20:,.2f} MB in fp32)"
        yield Item(f"it may act only on another platform, or above some size: it was idle on calls of up to {size}")


def _largest_scores(result: Result) -> int:
    return result.model.largest_scores if result.model else math.prod(case_of(result.case).problem.score_shape)


def _effect_notes(verdicts: list[GuardVerdict], guarded: list[Result]) -> Iterator[Item]:
    guard, acting = verdicts[0].guard, [result for result in guarded if not result.idle]
    effects = {result.case: result.model.effect for result in acting if result.model and result.model.effect}
    for effect, phrase in _EFFECTS.items():
        if cases := [case for case in effects if effects[case] == effect]:
            which = "" if len(effects) == 1 else f" ({cases[0] if len(cases) == 1 else f'{len(cases)} models'})"
            yield Item(f"on MATH, {guard} {phrase}{which}")
    for reason in {result.model.why_coarse for result in acting if result.model and result.model.why_coarse}:
        yield Item(f"that rests on the model's own dtype alone, since {reason}")
    if changed := [f"{each.changes:,} of {each.passes:,} on {each.backend}" for each in verdicts if each.changes]:
        yield Item(f"{guard} changes right outputs within rounding: {', '.join(changed)}")
    elif not effects and any(each.passes for each in verdicts) and any(result.digest for result in acting):
        yield Item(f"{guard} leaves every right output equal, bit for bit")


def _caveats(judgement: Judgement) -> list[Item]:
    """Returns warnings about the limits of the verdict "not needed" in this run."""
    specs = [spec for each in judgement.guards if each.word == "not needed" for spec in specs_of(each.guard)]
    items = []
    header = judgement.run.header
    if specs:
        advice = "keep a guard until every platform that you ship on says the same"
        items.append(Item(f"the advice holds for {header.environment.platform} alone: {advice}"))
    # Another platform's kernel concerns only a user who has chosen its guard.
    family, is_chosen = family_of(header.environment.platform), _has_few_guards(judgement)
    not_needed = {spec.name for spec in specs if spec.meant_for and (is_chosen or spec.meant_for.family == family)}
    purposes = untested_target_kernels(judgement.run)
    if untested := [f"{guard} (for {kernel})" for guard, kernel in purposes.items() if guard in not_needed]:
        items.append(Item(f"no reason to drop {' or '.join(untested)}: that kernel did not run"))
    return items
