"""Loads users' own suites: a TOML file of axes, a list of cases in a Python module, or a capture (recorded calls)."""

import itertools
import math
import os
import pkgutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from sdpa_cases import captured
from sdpa_cases.case import GRADIENT_AXES, Case, applicable_axes
from sdpa_cases.errors import CaseError, TooLarge, errors_at, require, require_choice
from sdpa_cases.packed import check_request_sizes
from sdpa_cases.selection import CASE_AXES, axis_value
from sdpa_cases.suites.regressions import find_case

SCHEMA = 1
MAX_FILE_BYTES = 4 * 2**20
MAX_COMBINATIONS = 50_000

Grid = dict[str, list[Any]]


class _File(msgspec.Struct):
    schema: int = SCHEMA
    cases: list[str] = []
    grid: list[dict[str, Any]] | dict[str, Any] = []


def from_file(path: str) -> list[Case]:
    with errors_at(path):
        require(Path(path).stat().st_size <= MAX_FILE_BYTES, f"larger than the limit of {MAX_FILE_BYTES // 2**20} MB")
        document = msgspec.toml.decode(Path(path).read_text(encoding="utf-8-sig"))
        schema = document.get("schema", SCHEMA)
        require(schema == SCHEMA, f"has schema {schema!r}, and this release reads schema {SCHEMA}")
        for key in document:
            require_choice("key", key, (*_File.__struct_fields__, *CASE_AXES))
        file = msgspec.convert(document, _File)
        shared = _grid({axis: given for axis, given in document.items() if axis in CASE_AXES})
        grids = [shared] if shared and file.grid == [] else []
        for number, table in enumerate([file.grid] if isinstance(file.grid, dict) else file.grid, 1):
            with errors_at(f"grid {number}"):
                grids.append(shared | _grid(table))
        count = len(file.cases) + sum(math.prod(map(len, grid.values())) for grid in grids)
        if not 0 < count <= MAX_COMBINATIONS:
            raise CaseError(f"describes {count:,} cases; give axes or `cases` for 1 to {MAX_COMBINATIONS:,}")
        return [*map(find_case, file.cases), *_combinations(grids)]


def from_module(name: str) -> list[Case]:
    """Returns the cases of `module:name`, which holds cases or their ids, or is a function that returns them."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        found = pkgutil.resolve_name(name)
        found = found() if callable(found) else found
        given = list(found) if isinstance(found, Iterable) and not isinstance(found, str) else [found]
    except (Exception, SystemExit) as error:
        raise CaseError(f"cannot load the suite {name}: {type(error).__name__}: {error}") from None
    with errors_at(name):
        for each in given:
            require(isinstance(each, Case | str), f"expected cases or their ids, found a {type(each).__name__}")
        require(given, "holds no case")
        return [find_case(each) if isinstance(each, str) else each for each in given]


def _grid(table: Mapping[str, Any]) -> Grid:
    grid: Grid = {}
    for axis, given in table.items():
        require(given != [], f"no values given for {axis}")
        grid[axis] = [axis_value(axis, each) for each in (given if isinstance(given, list) else [given])]
    return grid


def _combinations(grids: Sequence[Grid]) -> list[Case]:
    """Returns the grids' valid combinations. Raises if a grid gives no case, or if a value occurs in none."""
    cases: list[Case] = []
    used: set[tuple[str, Any]] = set()
    errors: dict[tuple[str, Any], str] = {}
    for grid in grids:
        before, last_error = len(cases), ""
        for values in itertools.product(*grid.values()):
            axes = applicable_axes(dict(zip(grid, values, strict=True)))
            try:
                check_request_sizes(axes)
                cases.append(Case.of(**axes))
                used.update(axes.items())
            except TooLarge:
                raise
            except CaseError as error:
                last_error = str(error)
                errors |= dict.fromkeys(axes.items(), last_error)
        require(len(cases) > before, last_error)
    for axis, choices in itertools.chain(*(grid.items() for grid in grids)):
        reason = "it needs grads" if axis in GRADIENT_AXES else "it needs a mask that has it"
        for value in choices:
            require((axis, value) in used, f"no case has {axis} = {value!r}: {errors.get((axis, value), reason)}")
    return cases


def from_capture(path: str, values: str | None = None) -> dict[Case, list[str]]:
    """Maps each call to the modules that made it. `values` is "generated", "real", or None (real where stored)."""
    modules: dict[Case, dict[str, None]] = {}
    for number, line in captured.open_capture(path).lines.items():
        if line.case is None:
            continue
        with errors_at(f"{path}, line {number}"):
            case = Case.from_id(line.case)
            if line.data and values != "generated":
                # Dropout can be checked only if no attention weight is tiny, and real values may give tiny weights.
                case = replace(case, problem=replace(case.problem, data=line.data, dropout=0.0))
                captured.values_file(line.data)
        modules.setdefault(case, {})[line.module] = None
    with errors_at(path):
        for case in {(case.problem.pattern, case.problem.shape("mask")): case for case in modules}.values():
            if case.problem.pattern:
                captured.visible_keys(case.problem)  # This raises if the pattern is missing or damaged.
        require(modules, "holds no call")
        if values == "real" and not any(case.problem.data for case in modules):
            raise CaseError("holds no real values; capture with --values")
    return {case: list(names) for case, names in modules.items()}
