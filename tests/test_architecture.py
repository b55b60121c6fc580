"""Imports point one way."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each part may import those of earlier lines.
LAYERS = [
    ["sdpa_cases"],
    ["errors", "option_help", "__version__"],
    ["guards", "adapters", "results", "devices"],
    ["oracle"],
    ["backends"],
    ["capturing"],
    ["runner"],
    ["report"],
    ["diagnose"],
    ["selftest"],
    ["testing"],
    ["pytest_run"],
    ["cli", "pytest_plugin"],
    ["__main__", "__init__"],
]
RANK = {part: rank for rank, parts in enumerate(LAYERS) for part in parts}
FILES = sorted(path.relative_to(ROOT) for root in ("harness", "cases") for path in (ROOT / root).rglob("*.py"))
STANDALONE = ("guards", "adapters")  # users import or copy these without the rest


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
    limit = 0 if part in STANDALONE else RANK[part]
    upward = [
        (str(path), other) for path in files for other in imported_parts(path) if other != part and RANK[other] >= limit
    ]
    assert files
    assert upward == []


def test_every_file_has_a_place():
    assert {part_of(path.with_suffix("").parts[1:]) for path in FILES} <= RANK.keys()
