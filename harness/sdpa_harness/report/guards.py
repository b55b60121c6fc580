"""Builds the report's sections on guards and on models."""

from sdpa_harness.report.examples import checks, some_modules
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.results.guard_verdicts import GuardVerdict, untested_purposes
from sdpa_harness.results.judge import Judgement
from sdpa_harness.results.records import Cost, Result, Run

_COLUMNS = "guard,backend,verdict,pairs,mends,enables,misses,breaks,moves,added time,added memory"
_LEGEND = (
    "pairs are checks with the guard off and on; it mends or misses those that fail without it, enables those that"
    " do not run without it, breaks those that pass, and moves some to another kernel"
)
_FEW_GUARDS = 2  # A run with so few was asked about each of them.


def guards_section(judgement: Judgement) -> Section:
    header, rows, untested = judgement.run.header, [], dict[str, list[str]]()
    for each in judgement.guards:
        if each.pairs:
            word = f"{each.word} on {header.environment.platform}" if each.word == "not needed" else each.word
            counts = (each.pairs, len(each.mends), len(each.enables), each.misses, each.breaks, each.moves)
            rows.append([each.guard, each.backend, word, *(f"{n:,}" for n in counts), *_cost(Cost.total(each.costs))])
        else:
            untested.setdefault(each.backend, []).append(each.guard)
    notes = [Item(_LEGEND), *_caveats(judgement)] if rows else []
    notes += [
        Item(f"untested on {name}, which ran no call that it alters: {', '.join(untested[name])}") for name in untested
    ]
    title = f"Guards, on the suite {header.suite}" if header.suite else "Guards, on the chosen cases"
    return Section(title, _COLUMNS.split(","), rows, notes)


def guards_that_matter(judgement: Judgement) -> Section:
    """Gives the whole table if the run has few guards. Otherwise each guard that changes a check has a line."""
    if len(judgement.run.header.guards) <= _FEW_GUARDS:
        return guards_section(judgement)
    acting: dict[tuple[str, str], list[GuardVerdict]] = {}
    for each in sorted(judgement.guards, key=lambda each: -len(each.mends)):
        if each.mends or each.enables or each.breaks:
            acting.setdefault((each.guard, each.word), []).append(each)
    items = []
    for (guard, word), alike in acting.items():
        line = f"{guard} is {word} on {', '.join(each.backend for each in alike)}: it mends "
        line += checks(sum(len(each.mends) for each in alike))
        line += f", lets {count:,} declined ones run" if (count := sum(len(each.enables) for each in alike)) else ""
        items.append(Item(f"{line} and breaks {sum(each.breaks for each in alike):,}"))
    busy = {guard for guard, _ in acting}
    if idle := dict.fromkeys(each.guard for each in judgement.guards if each.pairs and each.guard not in busy):
        items.append(Item(f"no effect on {judgement.run.header.environment.platform}: {', '.join(idle)}"))
    return Section("Guards", items=items + _caveats(judgement))


def _caveats(judgement: Judgement) -> list[Item]:
    """Advice to drop a guard says where it holds."""
    parts = {part for each in judgement.guards if each.word == "not needed" for part in each.guard.split("+")}
    platform, purposes = judgement.run.header.environment.platform, untested_purposes(judgement.run)
    advice = f"the advice holds for {platform} alone: keep a guard until every platform that you ship on says the same"
    lines = [advice] if any(":" in part for part in parts) else []
    if elsewhere := [f"{guard} (for {kernel})" for guard, kernel in purposes.items() if guard in parts]:
        lines.append(f"no reason to drop {' or '.join(elsewhere)}: that kernel did not run")
    return list(map(Item, lines))


def _cost(cost: Cost | None) -> list[str]:
    if cost is None or not cost.seconds or not cost.calls:
        return ["-", "-"]
    # A guard cannot save more than the whole call, so such a range is only the noise of a busy machine.
    ends = cost.added_range if cost.added_range and cost.added_range[0] > -cost.seconds else ()
    shares = [f"{round(100 * end / cost.seconds):+,}%" for end in ends]
    return [" to ".join(shares) or "-", f"{cost.added_bytes / 2**20:+,.2f} MB"]


def model_sections(run: Run) -> list[Section]:
    results = [result for result in run.results if result.model]
    backends = sorted({result.backend for result in results})
    cells: dict[str, dict[str, str]] = {}
    for result in results:
        if result.guard is None:
            cells.setdefault(result.case, {})[result.backend] = _difference(result)
    overview = [[case, *(row.get(backend, "-") for backend in backends)] for case, row in cells.items()]
    wrong = {(result.case, result.backend) for result in results if result.findings}
    details = [_model_row(result) for result in results if (result.case, result.backend) in wrong]
    columns = ("model", "backend", "guard", "status", "output against MATH", "wrong in")
    return [
        Section("Output of each model against its run under MATH", ["model", *backends], overview),
        Section("Models with a wrong call", columns, details),
    ]


def _difference(result: Result) -> str:
    model = result.model
    assert model is not None
    share = f" ({model.calls} of {model.calls + model.declined} calls)" if model.declined else ""
    return ("not finite" if model.difference is None else f"{model.difference:.2g}") + share


def _model_row(result: Result) -> list[str]:
    layers = some_modules([finding.module for finding in result.findings if finding.module], most=1)
    return [result.case, result.backend, result.guard or "-", result.status, _difference(result), layers or "-"]
