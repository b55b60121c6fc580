from builders import make_result, make_run
from sdpa_cases import grid
from sdpa_harness.report.markdown import write_markdown
from sdpa_harness.report.summary import summarize
from sdpa_harness.results.policy import Policy


def summary_of(results):
    run = make_run(*results)
    return summarize(run, Policy(), Policy().outcome(run))


def test_failures_are_grouped_by_what_sets_them_apart():
    cases = grid(dtype=["fp16", "bf16"], q_len=[8, 4, 64], causal=[False, True], grads=["", "qkv"])
    results = [
        make_result("fail" if case.problem.dtype == "bf16" and case.problem.grads else "pass", case.id, rerun=case.id)
        for case in cases
    ]
    (group,) = summary_of(results).sections[-1].items
    assert group.title == "cpu, backward, bf16: mismatch: 6 checks"
    assert group.lines[-1] == "rerun: bf16-b2-h3-lq4-lk4-d16-grad:qkv"


def test_markdown_puts_the_verdict_first_and_names_in_code_spans(tmp_path):
    write_markdown(summary_of([make_result("fail", backend="@me:`a`|<b>")]), tmp_path)
    text = (tmp_path / "report.md").read_text()
    assert text.startswith("# SDPA harness: FAILED")
    assert "| `` @me:`a`\\|<b> `` |" in text
