import pytest

from sdpa_cases import captured
from sdpa_harness.capturing.counts import Totals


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
