import shlex

import pytest

import sample_kernels
from folders import TESTS
from sdpa_cases import Case
from sdpa_harness import assert_conforms
from sdpa_harness.results.runs import read_run

MATRIX = (TESTS / "conformance/test_matrix.py").read_text()
FIVE_ROWS = Case.of(q_len=5).id
CASES = [
    FIVE_ROWS,
    Case.of(v_layout="stride2").id,
    Case.of(dtype="fp64", mask="holes", mask_type="fp32", kv_len=40).id,
]
USERS_TEST = """
import mine
from sdpa_harness import assert_conforms

def local(*tensors, **options):
    return mine.segfaults(*tensors, **options)

def test_kernel(sdpa_case):
    assert_conforms(local, sdpa_case)
"""


def each(option, values):
    return [f"{option}={value}" for value in values]


def test_the_matrix_under_xdist_writes_the_same_run_as_the_command(run_pytest, cli, tmp_path):
    backends = ["cpu", "mine:segfaults"]
    done = run_pytest(MATRIX, "-n", 2, *each("--sdpa-case", CASES), *each("--sdpa-backend", backends), "--sdpa-out=a")
    cli("run", *each("--case", CASES), *each("--backend", backends), "--out", "b")
    ours, theirs = (read_run(tmp_path / out) for out in "ab")
    assert done.returncode == 1
    assert "1 failed" in done.stdout.splitlines()[-1]
    ours.header.started = theirs.header.started
    assert ours.header == theirs.header
    assert [(one.key, one.status, one.known) for one in ours.results] == [
        (one.key, one.status, one.known) for one in theirs.results
    ]
    assert (tmp_path / "a/report.md").exists()


def test_checks_are_selected_with_k(run_pytest, tmp_path):
    done = run_pytest(
        MATRIX,
        *each("--sdpa-case", CASES),
        *each("--sdpa-backend", ["cpu", "math"]),
        "-k",
        "math and v:stride2",
        "--sdpa-out=out",
    )
    assert done.returncode == 0
    assert [(one.backend, one.guard) for one in read_run(tmp_path / "out").results] == [
        ("math", None),
        ("math", "contiguous-qkv"),
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--sdpa-suite=smok", "-n", 2], "choose from smoke, pr"),
        (["--sdpa-require=efficient", f"--sdpa-case={FIVE_ROWS}", "-n", 2], "efficient is unavailable"),
        (["--sdpa-require=cpu", f"--sdpa-case={CASES[1]}", "--sdpa-guard=none"], "backend cpu executed nothing"),
    ],
)
def test_a_run_that_cannot_do_what_was_asked_exits_2(run_pytest, words, message):
    done = run_pytest(MATRIX, *words)
    assert done.returncode == 2
    assert message in done.stdout + done.stderr


def test_a_users_crashing_kernel_fails_only_its_own_test(run_pytest):
    """The first run imports the test from a folder that is not on sys.path, and the rerun in pytest's usual way."""
    done = run_pytest(USERS_TEST, *each("--sdpa-case", CASES), "--import-mode=importlib")
    assert "1 failed, 2 passed" in done.stdout, done.stdout
    command = next(line for line in done.stdout.splitlines() if "rerun: " in line).partition("rerun: ")[2]
    rerun = run_pytest(USERS_TEST, *shlex.split(command)[1:]).stdout
    assert "1 failed in" in rerun
    assert "AssertionError: crash" in rerun


def test_a_suite_parametrizes_a_users_test_unless_they_bring_their_own_cases(run_pytest):
    source = """
import pytest
from sdpa_cases import grid, suite

def test_default(sdpa_case): pass

@pytest.mark.sdpa_suite("pr")
def test_marked(sdpa_case): pass

@pytest.mark.parametrize("sdpa_case", grid(q_len=[1, 2]))
def test_own(sdpa_case): pass
"""
    listed = run_pytest(source, "--collect-only").stdout
    assert listed.count("test_own[") == 2
    assert 100 < listed.count("test_default[") < listed.count("test_marked[")


def test_callables_without_a_name_are_told_apart_by_their_test(run_pytest, tmp_path):
    source = """
import mine, pytest, sdpa_harness

@pytest.mark.parametrize("factor", [1, 2])
def test_scaled(sdpa_case, factor):
    sdpa_harness.assert_conforms(lambda *tensors: factor * mine.correct(*tensors), sdpa_case)
"""
    run_pytest(source, f"--sdpa-case={FIVE_ROWS}", "--sdpa-out=out", "--sdpa-gate=contiguous-qkv")
    assert [(result.backend, result.status) for result in read_run(tmp_path / "out").results] == [
        ("test_theirs:<lambda>@test_scaled[1]", "pass"),
        ("test_theirs:<lambda>@test_scaled[2]", "fail"),
    ]


def test_an_unrelated_run_imports_nothing_heavy(run_pytest, cold_start):
    source = "import sys\ndef test_light(): assert not {'torch', 'msgspec', 'sdpa_cases'} & set(sys.modules)"
    assert "1 passed" in run_pytest(source).stdout


def test_assert_conforms_accepts_closures_and_guards():
    factor = 2

    def scaled(*tensors):
        return sample_kernels.correct(*tensors) / factor

    assert_conforms(scaled, FIVE_ROWS, guard=sample_kernels.doubles_output)
    with pytest.raises(AssertionError, match=r"out\[\d+, \d+, \d+, \d+\] is .* times what rounding can explain"):
        assert_conforms(scaled, FIVE_ROWS)


def test_assert_conforms_works_in_a_plain_script(program, tmp_path):
    script = f"import mine, sdpa_harness\nprint('ran')\nsdpa_harness.assert_conforms(mine.segfaults, '{FIVE_ROWS}')"
    (tmp_path / "script.py").write_text(script)
    done = program("script")
    assert done.stdout == "ran\n"
    assert "AssertionError: crash" in done.stderr
