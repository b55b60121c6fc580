import math
import types

import pytest

from sdpa_cases import Case, grid, suite
from sdpa_cases.generate.order import Pairs
from sdpa_harness.errors import UsageError
from sdpa_harness.results.runs import read_run
from sdpa_harness.runner import plan
from sdpa_harness.runner.request import Request
from sdpa_harness.runner.session import Session

pytest_plugins = ["builders"]

CASES = list(grid(dtype=["bf16", "fp32"], q_len=[20, 70], causal=[False, True]))
CHOSEN = [word for case in CASES for word in ("--case", case.id)] + ["--device", "cpu", "--jobs", 1]


def ordered(cases, backends=("math",), first=()):
    return Pairs(dict.fromkeys(cases, backends)).order_by_coverage(dict.fromkeys(cases, 1), first)


@pytest.mark.parametrize("name", ["smoke", "decode", "features", "models"])
def test_the_order_keeps_every_case_once_and_covers_pairs_sooner(name):
    cases = suite(name)
    order, pairs = ordered(cases), Pairs(dict.fromkeys(cases, ("math",)))
    assert sorted(case.id for case in order) == sorted(case.id for case in cases)
    half = len(cases) // 2
    assert pairs.count(order[:half]) > pairs.count(cases[:half])


def test_a_case_that_adds_nothing_waits_and_so_does_a_slow_one():
    plain, other_seed, long = Case.of(), Case.of(seed=1), Case.of(dtype="bf16", q_len=2048)
    novel = Case.of(dtype="fp16", causal=True)
    assert ordered([long, plain, other_seed, novel])[2:] == [long, other_seed]
    assert ordered([long, plain, other_seed, novel], first={long})[0] == long


def test_a_case_counts_only_for_a_kernel_that_supports_it():
    declined, supported = Case.of(dtype="fp32"), Case.of(dtype="fp16", q_len=300)
    assert ordered([declined, supported], ["flash"]) == [supported, declined]
    assert ordered([declined, supported], ["math"]) == [declined, supported]


def test_cases_that_a_kernel_declares_it_does_not_support_come_last(tmp_path, monkeypatch):
    (tmp_path / "narrow.py").write_text(
        "import torch, sdpa_harness\n"
        "@sdpa_harness.supports(dtypes=['bf16'])\n"
        "def attention(q, k, v, **options):\n"
        "    return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)\n"
    )
    monkeypatch.chdir(tmp_path)
    session = Session(Request(case_ids=[case.id for case in CASES], backends=["narrow:attention"], minutes=1))
    try:
        dtypes = [case.problem.dtype for case in dict.fromkeys(check.case for check in session.plan.checks)]
    finally:
        session.close()
    assert dtypes == ["bf16"] * 4 + ["fp32"] * 4


@pytest.mark.parametrize("minutes", [0, -1, math.nan, math.inf])
def test_a_limit_is_a_number_above_zero(minutes):
    with pytest.raises(UsageError, match="--minutes must be a number above 0"):
        Request(minutes=minutes)


@pytest.fixture
def stopped_after(cli_here, monkeypatch):
    """The clock jumps past any deadline after some cases have started, so no test depends on the machine's speed."""

    def run(cases, *words):
        readings = iter([0] * cases)
        with monkeypatch.context() as patch:
            patch.setattr(plan, "time", types.SimpleNamespace(monotonic=lambda: next(readings, 1e18)))
            return cli_here("run", *CHOSEN, "--minutes", 5, *words)

    return run


def test_a_run_that_is_cut_short_passes_but_is_never_a_whole_run(stopped_after, cli_here, tmp_path):
    done = stopped_after(3, "--out", "part")
    assert done.returncode == 0
    assert "Only 3 of 8 cases (" in done.stdout
    assert "this is not a whole run, as --minutes 5 ended it" in done.stdout
    part = read_run(tmp_path / "part")
    assert not part.header.complete
    assert len({result.case for result in part.results}) == part.header.reach.cases == 3
    assert 3 / 8 < part.header.reach.pairs / part.header.reach.planned_pairs < 1
    assert cli_here("report", "part").returncode == 0

    for refusing in (["baseline", "update", "part"], ["merge", "part", "--out", "merged"], ["compare", "part", "part"]):
        refused = cli_here(*refusing)
        assert (refused.returncode, "did not finish" in refused.stdout + refused.stderr) == (2, True), refusing

    assert cli_here("run", *CHOSEN, "--minutes", 600, "--out", "part", "--resume").returncode == 0
    whole = read_run(tmp_path / "part")
    assert (whole.header.complete, whole.header.reach) == (True, None)
    assert len({result.case for result in whole.results}) == 8
    assert [each for each in whole.results if each.case in {result.case for result in part.results}] == part.results


def test_a_limit_that_leaves_no_time_is_not_green(cli_here):
    done = cli_here("run", *CHOSEN, "--minutes", "0.0001")
    assert (done.returncode, "no check was executed within --minutes 0.0001" in done.stdout) == (2, True)


def test_a_failure_within_the_limit_fails_the_run(stopped_after, tmp_path):
    (tmp_path / "wrong.py").write_text("def attention(q, k, v, **options):\n    return q\n")
    done = stopped_after(2, "--backend", "wrong:attention", "--guard", "none")
    assert (done.returncode, "2 of 2 executed checks show something new that is wrong\n" in done.stdout) == (1, True)


def test_only_what_was_executed_counts_as_reached(stopped_after, tmp_path):
    (tmp_path / "choosy.py").write_text(
        "def attention(q, k, v, **options):\n"
        "    if q.shape[2] > 20 or q.element_size() == 2 or options:\n        raise NotImplementedError\n"
        "    return q\n"
    )
    done = stopped_after(7, "--backend", "choosy:attention", "--guard", "none")
    assert "Only 1 of 8 cases (0% of" in done.stdout
    assert "1 of 1 executed checks" in done.stdout
