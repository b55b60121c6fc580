"""Green means that all that was asked for ran, and that a known issue or the baseline covers each failure."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import strategies  # noqa: F401  It seeds Hypothesis.
from builders import CASE, accept, judge, make_result, make_run, store
from sdpa_cases import Case
from sdpa_harness.report.guards import guards_section
from sdpa_harness.results.baseline import Baseline, find_baseline
from sdpa_harness.results.judge import Judgement
from sdpa_harness.results.known_issues import KnownIssue, mark_known
from sdpa_harness.results.records import FAILURES, Finding, Result
from sdpa_harness.results.runs import read_run

pytest_plugins = ["builders"]

OTHER = "fp16-b1-h1-lq4-lk4-d8"
KEYS = [(case, backend, guard) for case in (CASE, OTHER) for backend in ("cpu", "math") for guard in (None, "g")]
ISSUE = KnownIssue(id="known", explanation="Ours.", backends=["cpu"], findings=["mismatch", "timeout"], tensors=["out"])
STATUS_OF = {"exception": "error", "timeout": "timeout", "crash": "crash"}

findings = st.one_of(
    st.builds(
        Finding,
        st.sampled_from(["mismatch", "nonfinite", "bias", "nan_lost", "hidden_keys"]),
        st.just("wrong"),
        tensor=st.sampled_from(["out", "dq"]),
    ),
    st.builds(Finding, st.just("exception"), st.sampled_from(["raised ValueError: odd", "raised KeyError: 'x'"])),
    st.builds(Finding, st.sampled_from(["timeout", "crash"]), st.just("the process ended")),
)


def judged(key, found, otherwise="pass"):
    """A result as a run would record it, with the status of its worst finding."""
    status = max((STATUS_OF.get(each.kind, "fail") for each in found), key=FAILURES.index, default=otherwise)
    result = Result(case=key[0], backend=key[1], guard=key[2], status=status, findings=list(map(replace, found)))
    mark_known(result, [ISSUE])
    return result


def results(key):
    statuses = st.sampled_from(["pass", "pass", "pass", "unsupported", "out_of_memory"])
    return st.builds(judged, st.just(key), st.just([]) | st.lists(findings, min_size=1, max_size=2), statuses)


@st.composite
def pairs(draw):
    """Two runs that differ in one check at most, so that this check decides."""
    old = [draw(results(key)) for key in draw(st.lists(st.sampled_from(KEYS), min_size=1, max_size=4, unique=True))]
    return old, [draw(results(old[0].key)), *old[1:]]


def exit_code(old, new):
    """Of `compare`, or of a run without a baseline."""
    baseline = old and Baseline(Path("old"), make_run(*old))
    return Judgement(make_run(*new, guards=["g"]), baseline, needs_baseline_checks=True).outcome.exit_code


@settings(max_examples=100)
@given(pairs(), findings, st.booleans())
def test_a_further_finding_never_turns_red_to_green(pair, finding, has_baseline):
    old, (first, *rest) = pair[0] if has_baseline else None, pair[1]
    if exit_code(old, [first, *rest]) and first.is_wrong:
        assert exit_code(old, [judged(first.key, [*first.findings, finding]), *rest])


@settings(max_examples=100)
@given(pairs(), st.sampled_from(FAILURES), st.booleans())
def test_a_worse_status_never_turns_red_to_green(pair, status, has_baseline):
    old, (first, *rest) = pair[0] if has_baseline else None, pair[1]
    is_worse = first.status == "pass" or (first.is_wrong and FAILURES.index(status) > FAILURES.index(first.status))
    if exit_code(old, [first, *rest]) and is_worse:
        assert exit_code(old, [replace(first, status=status), *rest])


@settings(max_examples=60)
@given(pairs())
def test_a_run_that_lacks_a_result_is_never_green(pair):
    old, new = pair
    assert exit_code(old, new[1:]) == 2


@settings(max_examples=100)
@given(pairs(), findings)
def test_a_finding_that_nothing_covers_is_red(pair, finding):
    old, (first, *rest) = pair
    new = judged(first.key, [*first.findings, finding])
    related = [each for each in old[0].findings if each.tensor == finding.tensor]
    if not (related or new.findings[-1].known):
        assert exit_code(old, [new, *rest])


def test_a_less_severe_finding_in_the_baseline_does_not_hide_a_mismatch(cli_here, tmp_path):
    source = "import mine\ndef kernel(q, k, v):\n    return (mine.correct(q, k, v).nan_to_num() * {}).to(q.dtype)\n"
    words = ("--case", Case.of(dtype="bf16").id, "--backend", "drifts:kernel", "--guard", "none")
    (tmp_path / "drifts.py").write_text(source.format("1"))
    cli_here("run", *words, "--out", "before")
    cli_here("baseline", "update", "before")
    assert cli_here("run", *words).returncode == 0
    assert [each.kind for each in read_run(tmp_path / "before").results[0].findings] == ["nan_lost"]
    (tmp_path / "drifts.py").write_text(source.format("1.03"))
    assert cli_here("run", *words).returncode == 1


@pytest.mark.parametrize(("kind", "tensor"), [("mismatch", "dq"), ("nan_lost", "out")])
def test_a_baseline_keeps_each_kind_with_its_own_tensor(tmp_path, kind, tensor):
    held = [Finding("mismatch", "wrong", tensor="out"), Finding("nan_lost", "wrong", tensor="dq")]
    old = make_run(judged((CASE, "math", None), held))
    baseline, other = (
        accept(old, tmp_path),
        make_run(judged((CASE, "math", None), [Finding(kind, "wrong", tensor=tensor)])),
    )
    assert [judge(run, baseline).outcome.exit_code for run in (old, other)] == [0, 1]


def test_a_known_mismatch_does_not_hide_a_crash_that_needs_an_earlier_call(cli_here, tmp_path):
    (tmp_path / "twice.py").write_text(
        "import mine\ndef kernel(q, k, v):\n    return mine.crashes_after_four_rows(q, k, v) + (q.shape[2] == 17)\n"
    )
    (tmp_path / "known.toml").write_text(
        'schema = 1\n[[issue]]\nid = "x"\nexplanation = "x"\nbackends = ["twice:kernel"]\n'
        'findings = ["mismatch", "weights_sum"]\ncase = { q_len = [17] }\n'
    )
    words = ("run", "--backend", "twice:kernel", "--guard", "none", "--known-issues", "known.toml", "--jobs", 1)
    first, second = (f"--case={Case.of(q_len=rows).id}" for rows in (4, 17))
    assert cli_here(*words, second).returncode == 0
    assert cli_here(*words, first, second, "--out", "out").returncode == 1
    assert {each.status for each in read_run(tmp_path / "out").results} == {"pass", "crash"}


def test_compare_fails_when_a_backend_is_gone(cli_here, tmp_path):
    store(make_run(make_result(), make_result(backend="math")), tmp_path / "old")
    store(make_run(make_result()), tmp_path / "new")
    done = cli_here("compare", "old", "new")
    assert (done.returncode, "1 of math" in done.stdout) == (2, True)
    assert cli_here("compare", "new", "old").returncode == 0


@pytest.mark.parametrize("command", [["report", "stored"], ["run", "--case", CASE]])
@pytest.mark.parametrize(
    ("option", "message"),
    [
        (["--baseline", "empty"], "empty holds neither a run nor a baseline"),
        (["--baseline", ""], "path is empty"),
        (["--fail-on", "fixed"], "there is none for this platform"),
    ],
)
def test_an_option_that_can_have_no_effect_is_refused(cli_here, tmp_path, command, option, message):
    store(make_run(make_result()), tmp_path / "stored")
    (tmp_path / "empty").mkdir()
    done = cli_here(*command, *option)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("platform", "kernel", "is_cleared"),
    [("cpu-test", "cpu", False), ("rocm-gfx942", "flash", False), ("rocm-gfx942", "efficient", True)],
)
def test_a_guard_is_cleared_only_by_the_kernel_that_it_was_written_for(platform, kernel, is_cleared):
    pair = (make_result(kernel=kernel, guard=guard) for guard in (None, "contiguous-qkv"))
    section = guards_section(judge(make_run(*pair, platform=platform)))
    assert section.rows[0][2] == f"not needed on {platform}"
    assert ("no reason to drop" not in str(section.items)) == is_cleared


@pytest.mark.parametrize("kind", ["not_reproduced", "outside_kernel"])
def test_a_failure_that_cannot_be_repeated_decides_no_verdict(kind):
    flaky = make_result("crash", OTHER, guard="g", kind=kind)
    run = make_run(make_result("fail"), make_result(guard="g"), make_result(case=OTHER), flaky)
    assert guards_section(judge(run)).rows[0][2] == "needed"


def test_a_check_that_broke_off_outside_a_kernel_has_no_verdict_even_if_the_baseline_has_it(tmp_path):
    run = make_run(make_result(), make_result("crash", OTHER, kind="outside_kernel"))
    outcome = judge(run, find_baseline(str(store(run, tmp_path)), "cpu-test")).outcome
    assert (outcome.exit_code, "outside a kernel's call" in outcome.verdict) == (2, True)
