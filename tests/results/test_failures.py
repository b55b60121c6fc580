"""Different errors are different failures: in reports, against a baseline, and while shrinking."""

from contextlib import closing

import pytest

from builders import accept, check_here, judge, make_result, make_run, review, store
from sample_kernels import asserts_in_two_ways, correct
from sdpa_cases import Case
from sdpa_harness.checks.check import Check
from sdpa_harness.diagnose import shrink
from sdpa_harness.diagnose.diagnosis import one_of_each_group
from sdpa_harness.report.briefing import Briefing
from sdpa_harness.results.baseline import find_baseline
from sdpa_harness.results.failures import failure_of, is_same_fault
from sdpa_harness.results.migrations import upgrade_result
from sdpa_harness.results.records import Finding
from sdpa_harness.runner.request import Request
from sdpa_harness.runner.session import Session
from sdpa_harness.targets import Target

RAISED = "the forward raised RuntimeError: "
# Each line is one cause, as it reads on different cases.
CAUSES = [
    [f"{RAISED}(*bias): last dimension must be contiguous"],
    [f"{RAISED}query is not correctly aligned (strideM)"],
    [f"{RAISED}key is not correctly aligned (strideM)"],
    ["the backward raised RuntimeError: key is not correctly aligned (strideM)"],
    ["the forward raised ValueError: key is not correctly aligned (strideM)"],
    [f"{RAISED}shape '[2, 3, -1]' is invalid for 17", f"{RAISED}shape '[40]' is invalid for 1e-3"],
    [f"{RAISED}no tile for (4,) at 0x7f3a", f"{RAISED}no tile for (16x32, 8) at 0x10"],
    [f"{RAISED}expected Half, not torch.bfloat16", f"{RAISED}expected Float, not torch.float64"],
    [f"{RAISED}cannot load /tmp/ab1/k.so", f"{RAISED}cannot load /tmp/zz/other.so"],
    [f"{RAISED}no kernel_9f3c0a7be1 in c4xk2m7q5z", f"{RAISED}no kernel_0e5ab2c6d4 in zy3v6w2n8p"],
    [f"{RAISED}hipError 719"],
    [f"{RAISED}hipError 1"],
    [f"{RAISED}Check failed. Too wide"],
    [f"{RAISED}Check failed. Too long"],
    ["the process died of signal 8 (Floating point exception)"],
    ["the process died of signal 11 (Segmentation fault)", "the process died of signal 6 (Aborted)"],
    ["the process exited with code 3"],
    ["the process exited with code 4"],
    [f"left cuda:{index} unusable: AcceleratorError: CUDA error: misaligned address" for index in (0, 1)],
    ["left cuda:0 unusable: AcceleratorError: CUDA error: an illegal memory access was encountered"],
]


def failure(message, rows=4):
    status, kind = ("error", "exception") if " raised " in message else ("crash", "crash")
    result = make_result(status, Case.of(q_len=rows).id)
    result.findings = [Finding(kind, message)]
    return upgrade_result(result)


def test_a_report_has_one_group_for_each_cause():
    results = [failure(message, rows) for rows, message in enumerate((each for line in CAUSES for each in line), 1)]
    (section,) = Briefing([review(make_run(*results))]).sections
    assert sorted(int(item.remark.split()[0]) for item in section.items) == sorted(map(len, CAUSES))
    assert any("query is not correctly aligned" in item.title for item in section.items)
    assert len(one_of_each_group(results)) == len(CAUSES)


@pytest.mark.parametrize("as_baseline", [True, False])
def test_a_baseline_accounts_only_for_the_error_that_it_holds(tmp_path, as_baseline):
    first, again, other = (failure(message) for message in (*CAUSES[5], *CAUSES[0]))
    run = make_run(first)
    accept(run, tmp_path) if as_baseline else store(run, tmp_path)
    baseline = find_baseline(str(tmp_path), "cpu-test")
    assert [judge(make_run(each), baseline).outcome.exit_code for each in (again, other)] == [0, 1]
    assert failure_of(baseline.results[first.key]) == failure_of(first)


@pytest.mark.parametrize(
    ("error", "alike"), [("AssertionError: assert rows > 1", True), ("AssertionErrorOfMine", False)]
)
def test_a_stored_error_without_words_holds_the_same_error_with_its_line(error, alike):
    stored = Finding("exception", "the forward raised AssertionError")
    assert is_same_fault(stored, Finding.of_error("exception", "the forward raised ", error)) == alike


def test_a_title_quotes_the_error_as_it_was_raised():
    raised = "the forward raised TypeError: AttnProcessor2_0 got 3 arguments"
    assert raised.partition("raised ")[2] in review(make_run(failure(raised))).causes[0].title


def test_a_bare_assert_is_told_apart_by_its_line():
    results = [check_here(asserts_in_two_ways, q_len=rows) for rows in (19, 21, 40)]
    assert failure_of(results[0]) != failure_of(results[1]) == failure_of(results[2])


def raises_in_two_ways(query, key, value, **options):
    if query.shape[2] > 20:
        raise RuntimeError(f"{query.shape[2]} rows do not fit a tile")
    if query.shape[2] < 20:
        raise RuntimeError("too few rows")
    return correct(query, key, value, **options)


def test_the_shrinker_keeps_to_its_error():
    check = Check(Case.of(q_len=40), Target("test_failures:raises_in_two_ways"))
    with closing(Session(Request(backends=["math"], guards=["none"], baseline="none", device="cpu"))) as session:
        experiments = shrink.Experiments(session, session.workers()[0], check, seconds=600)
        experiments.reproduce()
        assert shrink.smallest(experiments, shrink.simplified(experiments, check.case)).problem.q_len == 21
