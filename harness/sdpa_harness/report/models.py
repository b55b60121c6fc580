"""Builds the report's sections on whole models: a user's own in full, and the built-in ones in brief."""

from collections.abc import Iterator

from sdpa_cases.case import USERS_MODEL
from sdpa_harness.origins import origin_of
from sdpa_harness.report.causes import format_modules, group_by
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.results.records import GRADIENTS, Layer, ModelRun, Result, Run, case_of

_COLUMNS = ("backend", "with", "result", "calls", "budget used", "first wrong layer", "distance", "which is")
_ROUNDING_FACTOR = 2  # An output up to this many times as far away as MATH's does not show a wrong call.


def model_sections(run: Run) -> Iterator[Section]:
    of_models = (each for each in run.results if each.model or each.case.startswith(USERS_MODEL))
    by_model = group_by(of_models, lambda each: case_of(each.case).problem.function)
    if built_in := by_model.pop("", None):
        yield from _built_in_sections(built_in)
    for name, results in by_model.items():
        # The table of guards has the built-in ones that nobody asked for.
        asked = {None, *(each.guard for each in results if each.captured == "asked")}
        shown = [each for each in results if each.guard in asked or origin_of(each.guard or "").is_users_code]
        runs = [(each, each.model) for each in shown if each.model]
        notes = [*_notes_on_distance(runs), *_notes_on_kernels(runs)]
        yield Section(f"Model {name}", _COLUMNS, list(map(_row, shown)), notes, on_first_screen=True)
        yield _layers_section(name, runs)


def _row(result: Result) -> list[str]:
    if not (model := result.model):
        return [result.backend, result.guard or "-", result.status, *["-"] * (len(_COLUMNS) - 3)]
    total = model.calls + model.declined
    calls = f"{model.calls:,} of {total:,}" if model.declined else f"{total:,}"
    first_wrong = next((finding.module for finding in result.findings if finding.module), "-")
    start = [result.backend, result.guard or "-", result.status, calls, _share(result.ratio), first_wrong]
    if model.math_distance is None:
        return [*start, "-", "-"]
    if model.distance is None:
        return [*start, "not finite", "a bug"]
    # If every call is right, the model has only amplified their rounding, however far it has come.
    is_rounding = not result.findings or model.distance <= _ROUNDING_FACTOR * model.math_distance
    meaning = "rounding" if is_rounding else "a bug"
    if is_rounding and any(finding.tensor in GRADIENTS for finding in result.findings):
        meaning = "rounding, but gradients are wrong"
    return [*start, f"{model.distance:.2g}", meaning]


def _share(ratio: float | None) -> str:
    if ratio is None:
        return "not finite"
    return f"{ratio:.2f}" if ratio < 100 else f"{ratio:.3g}"


def _notes_on_distance(runs: list[tuple[Result, ModelRun]]) -> Iterator[Item]:
    measured = [(result, model) for result, model in runs if model.math_distance is not None]
    for compared, group in group_by(measured, lambda each: each[1].compared).items():
        names = dict.fromkeys(result.backend for result, _ in group)
        where = "" if len(group) == len(measured) else f" on {', '.join(names)}"
        what = f"distance{where} is the rms error of {compared}, against the model in a higher precision"
        yield Item(f"{what}; MATH's own is {group[0][1].math_distance:.2g}")
    if runs and not measured:
        yield Item(f"no distance from a higher precision: {runs[0][1].why_no_distance}")


def _notes_on_kernels(runs: list[tuple[Result, ModelRun]]) -> Iterator[Item]:
    """Says which kernels torch chose, and why a layer did not get a faster one or the one that was forced."""
    layers: dict[tuple[str, str, str], list[str]] = {}
    for result, model in runs:
        who = f"{result.backend} with {result.guard}" if result.guard else result.backend
        for layer in model.layers:
            for kernel, reasons in layer.kernels.items():
                is_new = layer.name not in layers.get((result.backend, kernel, reasons), ()) or not result.guard
                if is_new and (reasons or result.backend == "default"):
                    layers.setdefault((who, kernel, reasons), []).append(layer.name)
    for (who, kernel, reasons), names in layers.items():
        yield Item(f"on {who}, {format_modules(names, most=1)} got {kernel}" + (f", not {reasons}" if reasons else ""))


def _layers_section(name: str, runs: list[tuple[Result, ModelRun]]) -> Section:
    def cell(result: Result, layer: Layer | None) -> str:
        if layer is None:
            return "-"
        others = [kernel for kernel in layer.kernels if kernel != result.backend]
        return _share(layer.ratio) + (f" on {' and '.join(others)}" if others else "")

    columns = [(result, {layer.name: layer for layer in model.layers}) for result, model in runs]
    names = dict.fromkeys(layer for _, layers in columns for layer in layers)
    rows = [[layer, *(cell(result, layers.get(layer)) for result, layers in columns)] for layer in names]
    titles = [f"{result.backend} with {result.guard}" if result.guard else result.backend for result, _ in runs]
    return Section(f"Share of the budget that each layer of {name} used", ["layer", *titles], rows)


def _built_in_sections(results: list[Result]) -> Iterator[Section]:
    models = [(result, result.model) for result in results if result.model]
    wrong = {(result.case, result.backend) for result in results if result.findings}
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
    backends = sorted({result.backend for result in results})
    overview = [[case, *(row.get(backend, "-") for backend in backends)] for case, row in cells.items()]
    columns = ("model", "backend", "guard", "status", "output against MATH", "wrong in")
    yield Section("Output of each model against its run under MATH", ["model", *backends], overview)
    yield Section("Models with a wrong call", columns, details)
