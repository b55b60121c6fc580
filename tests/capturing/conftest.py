import logging

import pytest

from sdpa_cases import captured
from sdpa_harness.results.captures import Totals


@pytest.fixture(autouse=True)
def without_compiler_trace(monkeypatch):
    """pytest gives a handler to each logger that does not propagate, and torch then dumps every graph it compiles."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "propagate", True)


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "calls.jsonl"
    captured.opened.clear()


@pytest.fixture
def lines(path):
    return lambda: list(captured.open_capture(path).lines.values())


@pytest.fixture
def counts(lines):
    return lambda: Totals(lines())
