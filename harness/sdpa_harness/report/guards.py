"""Builds the report's sections on guards (workarounds that wrap SDPA), and on runs of whole models."""

from sdpa_harness.guard_specs import specs_of
from sdpa_harness.report.causes import format_checks, format_modules, group_by
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.results.guard_verdicts import untested_target_kernels
from sdpa_harness.results.judge import Judgement
from sdpa_harness.results.records import Cost, Run

_COLUMNS = ("guard", "backend", "verdict", "pairs", "fixes", "enables", "misses", "breaks", "moves")
_LEGEND = (
    "pairs are checks with the guard off and on; it fixes or misses those that fail without it, enables those that"
    " do not run without it, breaks those that pass, and moves some to another kernel"
)
_FEW_GUARDS = 2  # With at most this many guards, the user has chosen them by name and wants the whole table.
_NARROW = 0.2  # A range of added time is always shown if it spans at most this share of the unguarded time.


def guards_section(judgement: Judgement) -> Section:
    header, rows, untested = judgement.run.header, [], dict[str, list[str]]()
    is_timed = any(cost.seconds for each in judgement.guards for cost in each.costs)
    cost_columns = {"added time": _added_time} if is_timed else {}
    cost_columns["added memory"] = lambda cost: f"{cost.added_bytes / 2**20:+,.2f} MB"
    for each in judgement.guards:
        if each.pairs:
            word = f"{each.word} on {header.environment.platform}" if each.word == "not needed" else each.word
            counts = (each.pairs, len(each.fixes), len(each.enables), each.misses, each.breaks, each.moves)
            cost = Cost.total(each.costs)
            cost_cells = [describe(cost) if cost else "-" for describe in cost_columns.values()]
            rows.append([each.guard, each.backend, word, *(f"{count:,}" for count in counts), *cost_cells])
        else:
            untested.setdefault(each.backend, []).append(each.guard)
    notes = [Item(_LEGEND), *_caveats(judgement)] if rows else []
    for backend, guards in untested.items():
        notes.append(Item(f"untested on {backend}, which ran no call that it alters: {', '.join(guards)}"))
    title = f"Guards, on the suite {header.suite}" if header.suite else "Guards, on the chosen cases"
    return Section(title, [*_COLUMNS, *cost_columns], rows, notes)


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
    if len(judgement.run.header.guards) <= _FEW_GUARDS:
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
    return Section("Guards", items=items + _caveats(judgement))


def _caveats(judgement: Judgement) -> list[Item]:
    """Returns warnings about the limits of the verdict "not needed" in this run."""
    specs = [spec for each in judgement.guards if each.word == "not needed" for spec in specs_of(each.guard)]
    items = []
    if any(spec.is_users_code for spec in specs):
        advice = "keep a guard until every platform that you ship on says the same"
        items.append(Item(f"the advice holds for {judgement.run.header.environment.platform} alone: {advice}"))
    purposes, not_needed = untested_target_kernels(judgement.run), {spec.name for spec in specs}
    if untested := [f"{guard} (for {kernel})" for guard, kernel in purposes.items() if guard in not_needed]:
        items.append(Item(f"no reason to drop {' or '.join(untested)}: that kernel did not run"))
    return items


def model_sections(run: Run) -> list[Section]:
    models = [(result, result.model) for result in run.results if result.model]
    wrong = {(result.case, result.backend) for result, _ in models if result.findings}
    cells, details = dict[str, dict[str, str]](), []
    for result, model in models:
        difference = "not finite" if model.difference is None else f"{model.difference:.2g}"
        if model.declined:
            difference += f" ({model.calls} of {model.calls + model.declined} calls)"
        if result.guard is None:
            cells.setdefault(result.case, {})[result.backend] = difference
        if (result.case, result.backend) in wrong:
            layers = format_modules([finding.module for finding in result.findings if finding.module], most=1)
            details.append([result.case, result.backend, result.guard or "-", result.status, difference, layers or "-"])
    backends = sorted({result.backend for result, _ in models})
    overview = [[case, *(row.get(backend, "-") for backend in backends)] for case, row in cells.items()]
    columns = ("model", "backend", "guard", "status", "output against MATH", "wrong in")
    return [
        Section("Output of each model against its run under MATH", ["model", *backends], overview),
        Section("Models with a wrong call", columns, details),
    ]
