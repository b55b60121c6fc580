"""Builds the report's sections on guards and on models."""

from sdpa_harness.report.examples import some_modules
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.results.guard_verdicts import guard_verdicts, untested_purposes
from sdpa_harness.results.records import Cost, Result, Run

_COLUMNS = ("guard", "backend", "verdict", "pairs", "mends", "misses", "breaks", "moves", "added time", "added memory")


def guards_section(run: Run) -> Section:
    rows, untested, purposes, caveats = [], dict[str, list[str]](), untested_purposes(run), dict[str, None]()
    for each in guard_verdicts(run):
        counts = (each.pairs, each.mends, each.fails_to_mend, each.breaks, each.moves)
        if each.pairs:
            elsewhere = [part for part in each.guard.split("+") if part in purposes and each.word == "not needed"]
            caveats |= dict.fromkeys(elsewhere)
            word = f"{each.word} here" if elsewhere else each.word
            rows.append([each.guard, each.backend, word, *(f"{n:,}" for n in counts), *_cost(Cost.total(each.costs))])
        else:
            untested.setdefault(each.guard, []).append(each.backend)
    guards_of: dict[str, list[str]] = {}
    for guard, backends in untested.items():
        guards_of.setdefault(", ".join(backends), []).append(guard)
    notes = [
        Item(f"{guard} was written for {purposes[guard]}. That did not run, so this is no reason to drop the guard")
        for guard in caveats
    ]
    notes += [
        Item(f"{', '.join(guards)}: untested on {backends}, which ran no call that it would alter")
        for backends, guards in guards_of.items()
    ]
    title = f"Guards, on the suite {run.header.suite}" if run.header.suite else "Guards, on the chosen cases"
    return Section(title, _COLUMNS, rows, notes)


def _cost(cost: Cost | None) -> list[str]:
    if cost is None or not cost.seconds or not cost.calls:
        return ["-", "-"]
    share, each = cost.added_seconds / cost.seconds, 1e6 * cost.added_seconds / cost.calls
    return [f"{share:+.0%}, {each:+,.0f} us", f"{cost.added_bytes / 2**20:+,.2f} MB"]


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
