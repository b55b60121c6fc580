"""Imports point one way, between files as between folders."""

import ast
import graphlib

import pytest

from folders import ROOT

# Each part may import those of earlier lines.
LAYERS = [
    ["sdpa_cases"],
    ["origins", "option_help", "__version__"],
    ["errors", "guard_specs"],
    ["guards", "targets", "results", "devices"],
    ["oracle", "settings"],
    ["backends"],
    ["libraries"],
    ["capturing"],
    ["models"],
    ["checks"],
    ["runner"],
    ["report"],
    ["diagnose"],
    ["selftest"],
    ["testing"],
    ["pytest_run"],
    ["cli", "github", "pytest_plugin"],
    ["__main__", "__init__"],
]
RANK = {part: rank for rank, parts in enumerate(LAYERS) for part in parts}
FILES = sorted(path.relative_to(ROOT) for root in ("harness", "cases") for path in (ROOT / root).rglob("*.py"))


def part_of(names):
    return "sdpa_cases" if names[0] == "sdpa_cases" else names[1] if len(names) > 1 else "__init__"


def imported_parts(path):
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (part_of(each) for each in names if each[0] in ("sdpa_cases", "sdpa_harness"))


@pytest.mark.parametrize("part", sorted(RANK.keys() - {"__version__"}))
def test_a_part_imports_only_those_below_it(part):
    files = [path for path in FILES if part_of(path.with_suffix("").parts[1:]) == part]
    upward = [
        (str(path), other)
        for path in files
        for other in imported_parts(path)
        if other != part and RANK[other] >= RANK[part]
    ]
    assert files
    assert upward == []


def test_every_file_has_a_place():
    assert {part_of(path.with_suffix("").parts[1:]) for path in FILES} <= RANK.keys()


MODULES = {".".join(path.with_suffix("").parts[1:]).removesuffix(".__init__"): path for path in FILES}


def imported_modules(path):
    """Imports inside functions and for type checking count too."""
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def test_no_files_import_each_other_in_a_circle():
    # The top package loads its public names lazily, and others take only its version from it.
    graph = {name: set(imported_modules(path)) - {"sdpa_harness"} for name, path in MODULES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= MODULES.keys()


def test_each_module_says_what_it_is_for():
    assert [name for name, path in MODULES.items() if not ast.get_docstring(ast.parse((ROOT / path).read_text()))] == []
