import csv
import io
import re
from xml.etree import ElementTree

from builders import check_here, make_result, make_run, review
from sample_kernels import correct
from sdpa_cases import grid
from sdpa_harness.report.causes import failure_lines
from sdpa_harness.report.formats import csv_table, junit, markdown
from sdpa_harness.results.records import Finding

HOSTILE = "=cmd|' /C x'!A0 @me <b>`a`</b> [x](http://y) ]]> \x00\x1b\n# title"


def review_of(results, **fields):
    return review(make_run(*results, **fields))


def test_failures_are_grouped_by_what_sets_them_apart():
    cases = grid(dtype=["fp16", "bf16"], q_len=[8, 4, 64], causal=[False, True], grads=["", "qkv"])
    results = [
        make_result("fail" if case.problem.dtype == "bf16" and case.problem.grads else "pass", case.id, rerun=case.id)
        for case in cases
    ]
    (group,) = review_of(results).summary.sections[-1].items
    assert group.title == "cpu, backward, bf16: wrong output: 6 checks"
    assert group.lines[-1] == "rerun: bf16-b2-h3-lq4-lk4-d16-grad:qkv"


def test_one_fault_is_one_group_across_guards_and_the_default_backend():
    results = [
        make_result("fail", backend=backend, guard=guard, kernel="cpu")
        for backend in ("cpu", "default")
        for guard in (None, "expand-mask")
    ]
    (group,) = review_of(results).summary.sections[-1].items
    assert group.title == "cpu and default: wrong output: 4 checks"


def test_a_failure_says_where_in_the_tensor_it_lies():
    def wrong_tail(query, key, value):
        out = correct(query, key, value)
        out[1, :, 64:] += 1
        return out

    lines = failure_lines(check_here(wrong_tail, q_len=96))
    assert "where in out: item 1 (of 0-1); all heads; rows 64-95 (of 0-95); all features" in lines


def test_markdown_puts_the_verdict_first_and_names_in_code_spans():
    text = markdown([review_of([make_result("fail", backend="@me:`a`|<b>")])])
    assert text.startswith("# SDPA harness: FAILED")
    assert "| `` @me:`a`\\|<b> `` |" in text


def test_no_users_text_is_live_in_markdown():
    failure = make_result("error", backend=HOSTILE, guard=HOSTILE, log=HOSTILE, kernel=HOSTILE)
    failure.findings = [Finding("exception", HOSTILE)]
    run = make_run(failure, make_result("unsupported", reason=HOSTILE), platform=HOSTILE)
    run.header.suite = HOSTILE
    text = markdown([review(run)] * 2)
    live = [re.sub(r"(`+).*?(?<!`)\1(?!`)", "", line) for line in text.splitlines() if not line.startswith("    ")]
    assert "@me" in text
    assert not [line for line in live if re.search("@me|<b>|http|# title", line)]


def test_markdown_fits_a_comment_however_much_failed():
    def failure(number):
        result = make_result("error", backend=f"kernel{number}", rerun=f"command{number}")
        result.findings = [Finding("exception", "\N{SNOWMAN}" * 500)] * 5
        return result

    crowded = review_of(map(failure, range(25)))
    for runs in (1, 6, 150):
        text = markdown([crowded] * runs)
        assert len(text.encode()) < 65_536
        assert text.startswith("# SDPA harness: FAILED")
        assert "rerun: command0" in text or "does not fit" in text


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
