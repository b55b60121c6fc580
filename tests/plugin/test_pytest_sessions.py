"""A pytest session, and the run that it stores, are green only if all that was asked for ran."""

import pytest

from builders import make_result, make_run, store
from sdpa_cases import Case
from sdpa_harness.results.runs import read_run

pytest_plugins = ["builders"]

CASES = [Case.of(q_len=rows).id for rows in (4, 5)]
STORED = ("--sdpa-out=out", "--sdpa-guard=none")  # Without guards, the plan is quick to make.
NO_SUITE = f"--sdpa-case={CASES[0]}"  # Tests that bring their own cases need not wait for `smoke` to be built.
START = f"""
import os, mine, pytest
from sdpa_harness import assert_conforms

pytestmark = pytest.mark.parametrize("sdpa_case", {CASES})

def declines(q, k, v):
    raise NotImplementedError("not today")

def test_right(sdpa_case):
    assert_conforms(mine.correct, sdpa_case)
"""


@pytest.mark.parametrize("words", [[], ["-n", 1]])
def test_a_kernel_that_declines_every_case_fails_the_session(run_pytest, words):
    done = run_pytest(f"{START}def test_none(sdpa_case): assert_conforms(declines, sdpa_case)", *words)
    assert (done.returncode, "declines executed nothing: not today" in done.stdout) == (2, True), done.stdout


def test_two_lambdas_of_one_test_are_stored_apart(run_pytest, cli_here, tmp_path):
    source = f"""{START}
@pytest.mark.parametrize("factors", [(1, 2), (2, 1)])
def test_both(sdpa_case, factors):
    for factor in factors:
        try:
            assert_conforms(lambda *qkv, factor=factor: factor * mine.correct(*qkv), sdpa_case)
        except AssertionError:
            pass
"""
    run_pytest(source, *STORED, NO_SUITE)
    assert sorted(each.status for each in read_run(tmp_path / "out").results) == ["fail"] * 4 + ["pass"] * 6
    assert cli_here("report", "out").returncode == 1


@pytest.mark.parametrize(
    ("more", "words", "exit_code", "told"),
    [
        ("def test_dies(sdpa_case): os._exit(1)", ["-n", 1], 1, "failed, and not by a check"),
        ("def test_late(sdpa_case): assert_conforms('flash', sdpa_case); assert 0", [], 1, "not by a check"),
        ("", ["-k", "lq4"], 0, "only some of its tests"),
        ("", ["-k", "lq4", "-n", 1], 0, "only some of its tests"),
        ("", ["--lf"], 0, "only some of its tests"),
        ("", [f"checks/test_theirs.py::test_right[{CASES[0]}]"], 0, "only some of its tests"),
    ],
)
def test_a_partial_session_is_stored_as_incomplete(run_pytest, cli_here, tmp_path, more, words, exit_code, told):
    assert run_pytest(START + more, *STORED, NO_SUITE, *words).returncode == exit_code
    assert "INCOMPLETE" in (tmp_path / "out/report.md").read_text()
    done = cli_here("report", "out")
    assert (done.returncode, told in done.stdout) == (2, True), done.stdout


def test_a_whole_session_is_stored_as_complete(run_pytest, cli_here, tmp_path):
    (tmp_path / "test_other.py").write_text("def test_unrelated(): pass")
    assert run_pytest(START, *STORED, NO_SUITE, "-k", "not unrelated").returncode == 0
    assert cli_here("report", "out").returncode == 0


def test_a_lambda_that_declines_is_not_covered_by_another(run_pytest, cli_here):
    source = f"""{START}
def test_one(sdpa_case): assert_conforms(lambda *qkv: mine.correct(*qkv), sdpa_case)
def test_other(sdpa_case): assert_conforms(lambda *qkv: declines(*qkv), sdpa_case)
"""
    assert run_pytest(source, *STORED, NO_SUITE).returncode == 2
    done = cli_here("report", "out")
    assert (done.returncode, "test_other executed nothing" in done.stdout) == (2, True), done.stdout


def test_a_conftest_that_cannot_be_imported_sets_the_earlier_run_aside(run_pytest, tmp_path):
    store(make_run(make_result()), tmp_path / "out")
    (tmp_path / "conftest.py").write_text("import absent")
    assert run_pytest(START, *STORED).returncode != 0
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".replaced"]


def test_a_test_that_checks_through_a_helper_counts_when_it_is_deselected(run_pytest, tmp_path):
    (tmp_path / "helper.py").write_text("from sdpa_harness import assert_conforms as conforms")
    tests = "".join(f"def test_{at}(): helper.conforms('math', {case!r})\n" for at, case in enumerate(CASES))
    assert run_pytest(f"import helper\n{tests}", *STORED, NO_SUITE, "-k", "test_0").returncode == 0
    assert not read_run(tmp_path / "out").header.complete


def test_a_check_that_is_declined_once_and_then_passes_is_stored_as_passed(run_pytest, tmp_path):
    source = f"""{START}
def ready_later(*qkv):
    return mine.correct(*qkv) if os.path.exists("ready") else declines(*qkv)

def test_twice(sdpa_case):
    assert_conforms(ready_later, sdpa_case)
    open("ready", "w").close()
    assert_conforms(ready_later, sdpa_case)
"""
    run_pytest(source, *STORED, NO_SUITE)
    assert [each.status for each in read_run(tmp_path / "out").results] == ["pass"] * 4


def test_a_declined_or_known_check_hides_neither_a_later_check_nor_an_error_of_its_test(run_pytest):
    source = f"""{START}
def test_declined(sdpa_case):
    assert_conforms(lambda *qkv: declines(*qkv) if qkv[0].shape[2] == 4 else mine.correct(*qkv), sdpa_case)
    assert 1 == 2

def test_known(sdpa_case):
    assert_conforms("cpu", "fp32-b1-h1-lq4-lk4-d8-causal-scale:0")
    no_such_name

def test_two(sdpa_case):
    assert_conforms(declines, sdpa_case)
    assert_conforms(lambda *qkv: 2 * mine.correct(*qkv), sdpa_case)

def test_only_declined(sdpa_case):
    assert_conforms(declines, sdpa_case)
"""
    done = run_pytest(source)
    assert "6 failed, 2 passed, 2 skipped in" in done.stdout, done.stdout


def test_the_first_check_is_inside_the_plugin_however_it_is_imported(run_pytest, tmp_path):
    source = f"""import sdpa_harness
def test_declined(): sdpa_harness.assert_conforms("flash", {CASES[0]!r})
def test_right(): sdpa_harness.assert_conforms("math", {CASES[0]!r})
"""
    assert "1 passed, 1 skipped" in run_pytest(source).stdout
    run_pytest(source, *STORED)
    run = read_run(tmp_path / "out")
    assert ([each.status for each in run.results], run.header.suite) == (["unsupported", "pass"], None)


def test_a_marker_chooses_the_suite_of_sdpa_check_and_of_the_stored_run(run_pytest, tmp_path):
    (tmp_path / "few.toml").write_text(f"schema = 1\ncases = {CASES}")
    source = """import pytest, sdpa_harness
@pytest.mark.sdpa_suite("few.toml")
def test_check(sdpa_check): sdpa_harness.assert_conforms(sdpa_check.backend.name, sdpa_check.case)
"""
    assert run_pytest(source, *STORED, "--sdpa-backend=math", "-n", 1).returncode == 0
    run = read_run(tmp_path / "out")
    assert (run.header.suite, [each.case for each in run.results]) == ("few.toml", CASES)


def test_a_kernel_that_stops_supporting_its_fitted_cases_fails_against_its_baseline(run_pytest, cli_here, tmp_path):
    source = """import mine, sdpa_harness
@sdpa_harness.supports(dtypes=["fp16"], head_dims=[{}])
def narrow(*qkv, **options): return mine.correct(*qkv, **options)
def test_narrow(sdpa_case): sdpa_harness.assert_conforms(narrow, sdpa_case)
"""
    assert run_pytest(source.format(24), "--sdpa-shard=1/100", *STORED).returncode == 0
    assert cli_here("baseline", "update", "out").returncode == 0
    done = run_pytest(source.format(400), "--sdpa-shard=1/100", "--sdpa-guard=none")
    assert (done.returncode, "lost support" in done.stdout) == (1, True), done.stdout


def test_a_run_whose_tests_skip_cases_is_not_stored_as_the_suite(run_pytest, tmp_path):
    source = """import pytest, sdpa_harness
def test_some(sdpa_case):
    if sdpa_case.problem.q_len != 4:
        pytest.skip()
    sdpa_harness.assert_conforms("math", sdpa_case)
"""
    (tmp_path / "few.toml").write_text(f"schema = 1\ncases = {CASES}")
    assert run_pytest(source, "--sdpa-suite=few.toml", *STORED).returncode == 0
    assert read_run(tmp_path / "out").header.suite is None
