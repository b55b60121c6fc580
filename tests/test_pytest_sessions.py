"""A pytest session, and the run that it stores, are green only if all that was asked for ran."""

import pytest

from sdpa_cases import Case
from sdpa_harness.results.run_file import read_run

CASES = [Case.of(q_len=rows).id for rows in (4, 5)]
START = f"""
import os, mine, pytest
from sdpa_harness import assert_conforms

pytestmark = pytest.mark.parametrize("sdpa_case", {CASES})

def declines(q, k, v):
    raise NotImplementedError("not today")

def test_right(sdpa_case):
    assert_conforms(mine.correct, sdpa_case)
"""


@pytest.mark.parametrize("words", [[], ["-n", 2]])
def test_a_kernel_that_declines_every_case_fails_the_session(run_pytest, words):
    done = run_pytest(f"{START}def test_none(sdpa_case): assert_conforms(declines, sdpa_case)", *words)
    assert (done.returncode, "declines executed nothing: not today" in done.stdout) == (2, True), done.stdout


@pytest.mark.parametrize("factors", [(1, 2), (2, 1)])
def test_two_lambdas_of_one_test_are_stored_apart(run_pytest, cli, tmp_path, factors):
    source = f"""{START}
def test_both(sdpa_case):
    for factor in {factors}:
        try:
            assert_conforms(lambda *qkv, factor=factor: factor * mine.correct(*qkv), sdpa_case)
        except AssertionError:
            pass
"""
    run_pytest(source, "--sdpa-out=out")
    assert sorted(each.status for each in read_run(tmp_path / "out").results) == ["fail"] * 2 + ["pass"] * 4
    assert cli("report", "out").returncode == 1


@pytest.mark.parametrize(
    ("more", "words", "exit_code", "told"),
    [
        ("def test_dies(sdpa_case): os._exit(1)", ["-n", 1], 1, "failed, and not by a check"),
        ("def test_broken(sdpa_case): raise KeyError", [], 1, "failed, and not by a check"),
        ("", ["-k", "lq4"], 0, "only some of its tests"),
        ("", ["-k", "lq4", "-n", 2], 0, "only some of its tests"),
        ("", ["--lf"], 0, "only some of its tests"),
        ("", [f"checks/test_theirs.py::test_right[{CASES[0]}]"], 0, "only some of its tests"),
    ],
)
def test_a_partial_session_is_stored_as_incomplete(run_pytest, cli, tmp_path, more, words, exit_code, told):
    assert run_pytest(START + more, "--sdpa-out=out", *words).returncode == exit_code
    assert "INCOMPLETE" in (tmp_path / "out/report.md").read_text()
    done = cli("report", "out")
    assert (done.returncode, told in done.stdout) == (2, True), done.stdout


def test_a_whole_session_is_stored_as_complete(run_pytest, cli, tmp_path):
    (tmp_path / "test_other.py").write_text("def test_unrelated(): pass")
    assert run_pytest(START, "--sdpa-out=out", "-k", "not unrelated").returncode == 0
    assert cli("report", "out").returncode == 0
