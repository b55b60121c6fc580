import json
import signal
from contextlib import closing

import pytest

from builders import make_result
from processes import is_alive, wait_until
from sdpa_cases import Case
from sdpa_harness.checks.check import Check
from sdpa_harness.report.causes import failure_lines
from sdpa_harness.results.runs import read_run
from sdpa_harness.runner.session import confirm, run_checks
from sdpa_harness.runner.worker import Worker
from sdpa_harness.targets import Target

GOOD, BAD = Case.of(q_len=4), Case.of(q_len=5)


def check(kernel, case):
    return Check(case, Target(f"sample_kernels:{kernel}"))


@pytest.fixture(scope="module")
def worker():
    with closing(Worker("cpu", threads=1, timeout=60)) as worker:
        yield worker


@pytest.mark.parametrize(
    ("kernel", "status", "told"),
    [
        ("segfaults", "crash", "Segmentation fault"),
        ("exits", "crash", "exited with code 3"),
        ("poisons_device", "crash", "illegal memory access"),
        ("raises", "error", "the forward raised ValueError"),
        ("calls_sys_exit", "error", "SystemExit"),
    ],
)
def test_a_bad_kernel_costs_one_result(worker, kernel, status, told):
    before, during, after = (worker.run(check(kernel, case)) for case in (GOOD, BAD, GOOD))
    assert [before.status, during.status, after.status] == ["pass", status, "pass"]
    assert told in during.findings[0].message


@pytest.mark.parametrize("kernel", ["segfaults", "raises"])
def test_the_log_says_where_it_happened(worker, kernel):
    assert "sample_kernels.py" in "".join(failure_lines(worker.run(check(kernel, BAD))))


@pytest.mark.parametrize(("kernel", "status"), [("segfaults", "crash"), ("raises", "error")])
def test_a_failure_inside_a_batch_falls_on_its_own_check(worker, kernel, status):
    worker.restart()
    cases = [Case.of(q_len=3), GOOD, BAD, Case.of(q_len=6)]
    ran = list(worker.run_all([check(kernel, case) for case in cases]))
    assert [(result.case, result.status) for result, _ in ran] == [
        (case.id, status if case == BAD else "pass") for case in cases
    ]
    assert [history for result, history in ran if result.case == BAD.id] == [cases[:2]]


def test_a_hang_costs_one_result_of_its_batch_and_the_log_says_where():
    with closing(Worker("cpu", threads=1, timeout=1)) as impatient:
        checks = [check("hangs", case) for case in (GOOD, BAD, GOOD)]
        before, hung, after = (result for result, _ in impatient.run_all(checks))
    assert [before.status, hung.status, after.status] == ["pass", "timeout", "pass"]
    assert "within 1 s" in hung.findings[0].message
    assert "sample_kernels.py" in "".join(failure_lines(hung))


def test_a_call_that_corrupts_the_process_costs_one_later_check_of_its_batch(worker):
    worker.restart()
    checks = [check("crashes_after_four_rows", Case.of(q_len=rows)) for rows in (4, 5, 6, 7)]
    assert [result.status for result, _ in worker.run_all(checks)] == ["pass", "crash", "pass", "pass"]


def test_a_log_holds_only_what_its_own_check_printed(worker):
    first, second = (result.log for result, _ in worker.run_all([check("raises", BAD)] * 2))
    assert first == second


def test_a_crash_is_confirmed_alone_and_traced_to_the_call_before(worker):
    worker.restart()
    assert worker.run(check("crashes_after_four_rows", GOOD)).status == "pass"
    crashing = check("crashes_after_four_rows", BAD)
    result = worker.run(crashing)
    assert not confirm(worker, crashing, result, [GOOD])
    assert (result.status, result.findings[-1].kind) == ("crash", "earlier_call")
    assert result.reproducer == f"{BAD.id}-after-{GOOD.id}"


def test_a_failure_that_does_not_come_back_says_so(worker):
    result = make_result("crash", kind="crash")
    assert not confirm(worker, check("correct", BAD), result, [GOOD])
    assert (result.status, result.findings[-1].kind) == ("crash", "not_reproduced")


def test_running_out_of_memory_is_retried_alone_and_reported_once(worker):
    with closing(Worker("cpu", threads=1, timeout=30)) as other:
        checks = [check("exhausts_memory", case) for case in (BAD, GOOD)]
        results = list(run_checks(checks, [worker, other], lambda worker, group: map(worker.run, group)))
    assert [(result.case, result.status) for result in results] == [(GOOD.id, "pass"), (BAD.id, "out_of_memory")]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_keeps_its_results_and_leaves_no_process(cli, tmp_path, how):
    (tmp_path / "stuck.py").write_text(
        "import os, pathlib, mine\n"
        "def kernel(q, k, v):\n"
        "    if q.shape[2] == 5:\n"
        "        pathlib.Path('pid').write_text(f'{os.getpid()}\\n')\n"
        "    return mine.hangs(q, k, v)\n"
    )
    process = cli("run", "--case", GOOD.id, "--case", BAD.id, "--backend", "stuck:kernel", "--out", "out", wait=False)
    pid, results = tmp_path / "pid", tmp_path / "out/results.jsonl"
    wait_until(lambda: pid.exists() and pid.read_text() and len(results.read_text().splitlines()) == 2)
    process.send_signal(how)
    process.communicate(timeout=60)
    wait_until(lambda: not is_alive(json.loads(pid.read_text())))
    run = read_run(results)
    assert process.returncode == (-how if how == signal.SIGKILL else 2)
    assert ([result.status for result in run.results], run.header.complete) == (["pass"], False)


def test_a_guard_that_keeps_a_kernel_from_segfaulting_is_needed(cli, tmp_path):
    (tmp_path / "fragile.py").write_text(
        "import ctypes, mine\n"
        "def kernel(q, k, v):\n"
        "    return mine.correct(q, k, v) if v.is_contiguous() else ctypes.string_at(0)\n"
    )
    case = Case.of(v_layout="bshd").id
    done = cli("run", "--case", case, "--backend", "fragile:kernel", "--gate", "contiguous-qkv", "--out", "out")
    assert (done.returncode, [each.status for each in read_run(tmp_path / "out").results]) == (0, ["crash", "pass"])
