import csv
import io
from xml.etree import ElementTree

import pytest

from builders import check_here, make_result, make_run, review
from sample_kernels import correct
from sdpa_cases import grid, suite
from sdpa_cases.selection import matching
from sdpa_harness.report.causes import failure_lines
from sdpa_harness.report.formats import csv_table, junit, write_reports
from sdpa_harness.report.wording import describe_fault
from sdpa_harness.results.records import FINDING_KINDS, Finding

HOSTILE = "=cmd|' /C x'!A0 @me <b>`a`</b> [x](http://y) ]]> \x00\x1b\n# title"


def review_of(results, **fields):
    return review(make_run(*results, **fields))


def test_failures_are_grouped_by_what_sets_them_apart():
    cases = grid(dtype=["fp16", "bf16"], q_len=[8, 4, 64], causal=[False, True], grads=["", "qkv"])
    results = [
        make_result("fail" if case.problem.dtype == "bf16" and case.problem.grads else "pass", case.id, rerun=case.id)
        for case in cases
    ]
    (group,) = review_of(results).sections[0].items
    assert (group.title, group.remark) == (
        "cpu: wrong output when the dtype is bf16 and gradients are needed",
        "6 checks",
    )
    assert group.lines[-1] == "rerun: bf16-b2-h3-lq4-lk4-d16-grad:qkv"


def test_one_fault_is_one_group_across_guards_and_the_default_backend():
    results = [
        make_result("fail", backend=backend, guard=guard, kernel="cpu")
        for backend in ("cpu", "default")
        for guard in (None, "expand-mask")
    ]
    (group,) = review_of(results).sections[0].items
    assert (group.title, group.remark) == ("cpu and default: wrong output", "4 checks")


def test_a_failure_says_where_in_the_tensor_it_lies():
    def wrong_tail(query, key, value):
        out = correct(query, key, value)
        out[1, :, 64:] += 1
        return out

    lines = failure_lines(check_here(wrong_tail, q_len=96))
    assert "where in out: item 1 (of 0-1); all heads; rows 64-95 (of 0-95); all features" in lines


def test_a_second_fault_with_the_same_symptom_does_not_hide_the_condition():
    cases = grid(q_len=list(range(20, 60)), v_layout=["contiguous", "padded"])
    is_wrong = [case.layouts.v == "padded" or case.problem.q_len == 20 for case in cases]
    results = [make_result("fail" if wrong else "pass", case.id) for case, wrong in zip(cases, is_wrong, strict=True)]
    (cause,) = review_of(results).causes
    assert cause.title == "cpu: wrong output, mostly when K and V strides differ"
    assert cause.example.result.case.endswith("v:padded")


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ("kv_len=129..", "there are more than 128 keys"),
        ("kv_len%16=1..", "the number of keys is no multiple of 16"),
        ("is_causal=true and lengths_differ=true", "the call is causal and the numbers of queries and keys differ"),
        ("mask_broadcasts_rows=true", "the mask has one row for all queries"),
        ("v_not_contiguous=true", "V is not contiguous"),
        ("gqa=true", "K and V have fewer heads than Q"),
        ("dtype=bf16 and has_mask=true", "the dtype is bf16 and there is a mask"),
    ],
)
def test_the_condition_of_a_fault_is_found_in_the_default_suite(where, words):
    wrong = set(matching(suite("smoke"), [where]))
    (cause,) = review_of([make_result("fail" if case in wrong else "pass", case.id) for case in suite("smoke")]).causes
    assert cause.title == f"cpu: wrong output when {words}"


def test_every_kind_of_finding_has_words():
    assert [kind for kind in FINDING_KINDS if " " not in describe_fault(Finding(kind, ""))] == []


def test_a_junit_file_that_would_be_too_large_has_a_test_for_each_cause(monkeypatch):
    cases = grid(seed=list(range(200)))
    report = review_of([make_result("fail" if at % 2 else "pass", case.id) for at, case in enumerate(cases)])
    monkeypatch.setattr("sdpa_harness.report.formats._MAX_JUNIT_BYTES", 5000)
    text = junit([report])
    assert len(text) < 5000
    tests = {test.get("name"): len(test) for test in ElementTree.fromstring(text).iter("testcase")}
    assert tests == {"cpu: wrong output": 1, "all checks: passed": 0}


def test_junit_counts_what_fails_the_job_and_keeps_text():
    failure = make_result("error", backend=HOSTILE)
    failure.findings = [Finding("exception", HOSTILE)]
    results = [failure, make_result(), make_result("fail", backend="math", known="some-issue")]
    whole, partial = ElementTree.fromstring(junit([review_of(results), review_of(results[1:], complete=False)]))
    assert [whole.get(total) for total in ("tests", "failures", "skipped", "errors")] == ["3", "1", "1", "0"]
    assert "<b>`a`</b>" in whole.find("testcase/failure").text
    assert partial.get("failures") == "0"
    cut_short = review(make_run(make_result(), complete=False, rules={"unfinished": "it was killed"}))
    assert ElementTree.fromstring(junit([cut_short])).find(".//error").get("message").endswith("it was killed")


def test_no_file_reads_as_ok_while_a_run_is_missing(tmp_path):
    write_reports([review_of([make_result()])], tmp_path, ["markdown", "html", "junit"], gaps=["rocm left no run"])
    for name in ("report.md", "report.html"):
        text = (tmp_path / name).read_text()
        assert ("SDPA harness: INCOMPLETE" in text, "rocm left no run" in text) == (True, True)
    assert ElementTree.parse(tmp_path / "junit.xml").find(".//error").get("message") == "rocm left no run"


def test_csv_has_the_axes_and_no_formula():
    case = "fp32-b1-h1-lq4-lk4-d8-scale:-0.5"
    results = [make_result("unsupported", case, backend=text, reason=text) for text in (HOSTILE, "+1+1", "-2+3", " @x")]
    rows = list(csv.DictReader(io.StringIO(csv_table([review_of(results)]))))
    assert [(row["q_len"], row["scale"]) for row in rows] == [("4", "-0.5")] * 4
    assert all(row["backend"].startswith("'") and row["reason"].startswith("'") for row in rows)


def test_each_csv_row_has_the_axes_of_its_own_case_in_any_order():
    first, second = (case.id for case in grid(q_len=[4, 5], mask="all", mask_type="additive"))
    reason = 'a "quoted", long\nreason'
    checks = [(first, "cpu"), (first, "math"), (second, "cpu"), (first, "default")]
    text = csv_table([review_of([make_result("unsupported", *check, reason=reason) for check in checks])])
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [row["q_len"] for row in rows] == ["4", "4", "5", "4"]
    assert {(row["reason"], row["dtype"], row["mask_fill"]) for row in rows} == {
        ('a "quoted", long reason', "fp32", "'-inf")
    }
    assert text.count("\r\n") == text.count("\n") == 5
