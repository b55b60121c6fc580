"""No kernel ends or corrupts a run, and what happens outside its call is not attributed to it."""

import itertools
import os
import signal
import threading
from contextlib import closing

import pytest

from processes import is_alive, wait_until
from sdpa_cases import Case
from sdpa_harness.checks.check import Check
from sdpa_harness.errors import HarnessError
from sdpa_harness.results.runs import read_run
from sdpa_harness.runner import process
from sdpa_harness.runner.worker import Worker
from sdpa_harness.targets import Target

GOOD, BAD = Case.of(q_len=4, grads="qkv"), Case.of(q_len=5)


@pytest.fixture(scope="module")
def worker():
    with closing(Worker("cpu", threads=1, timeout=60)) as worker:
        yield worker


@pytest.fixture(scope="module")
def impatient_worker():
    with closing(Worker("cpu", threads=1, timeout=1)) as worker:
        yield worker


def check(kernel, case):
    return Check(case, Target(f"unruly_kernels:{kernel}"))


@pytest.mark.parametrize(
    ("kernel", "kind", "told"),
    [
        ("returns_a_hostile_subclass", "type", "subclass _Hostile"),
        ("raises_an_unprintable_error", "exception", "_Unprintable"),
        ("closes_stderr", "process_state", "stderr"),
        ("closes_descriptor_2", "process_state", "stderr"),
        ("leaves_inference_mode_on", "process_state", "inference mode"),
        ("leaves_autocast_on", "process_state", "autocast"),
        ("leaves_a_default_device", "process_state", "default device"),
        ("changes_the_default_dtype", "process_state", "default dtype"),
        ("replaces_sdpa", "process_state", "F.scaled_dot_product_attention"),
        ("then_the_harness_dies", "outside_kernel", "signal 6"),
        ("then_the_harness_raises", "outside_kernel", "ZeroDivisionError"),
    ],
)
def test_it_costs_one_result_with_a_clear_cause(worker, kernel, kind, told):
    checks = [check(kernel, GOOD), check(kernel, BAD), Check(GOOD, Target("math")), check(kernel, GOOD)]
    before, during, *after = (result for result, _ in worker.run_all(checks))
    assert [each.status for each in (before, *after)] == ["pass"] * 3
    assert (during.findings[0].kind, told in during.findings[0].message) == (kind, True), during.findings


@pytest.mark.parametrize("kernel", ["labels_its_output", "returns_an_unhooked_subclass"])
def test_a_subclass_that_is_only_a_label_is_judged_by_its_values(worker, kernel):
    assert worker.run(check(kernel, BAD)).status == "pass"


def test_endless_printing_does_not_fill_the_disk(impatient_worker):
    worker, sizes, results = impatient_worker, [], []
    running = threading.Thread(target=lambda: results.append(worker.run(check("prints_without_end", BAD))))
    running.start()
    while running.is_alive():
        sizes.append(os.fstat(worker._log.fileno()).st_size)
        running.join(0.01)
    assert results[0].status == "timeout"
    assert sum(later < earlier for earlier, later in itertools.pairwise(sizes)) > 1


def test_an_import_that_hangs_stops_at_its_limit(impatient_worker, tmp_path, monkeypatch):
    impatient_worker.run(check("labels_its_output", GOOD))  # Its own imports take what they take.
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(600)\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(process, "IMPORT_SECONDS", 1)
    with pytest.raises(HarnessError, match="did not finish an import within 1 s"):
        impatient_worker.run(Check(GOOD, Target("slow:kernel")))


def test_what_a_module_replaces_on_import_reaches_only_its_own_kernel(cli, tmp_path):
    (tmp_path / "patcher.py").write_text(
        "import torch.nn.functional as F\n"
        "F.scaled_dot_product_attention = lambda q, *_, **__: q + 1\n"
        "def kernel(q, k, v):\n    return F.scaled_dot_product_attention(q, k, v)\n"
    )
    cli("run", "--case", BAD.id, "--backend", "patcher:kernel", "--backend", "math", "--out", "out")
    statuses = {each.backend: each.status for each in read_run(tmp_path / "out").results}
    assert statuses == {"patcher:kernel": "fail", "math": "pass"}


def test_an_import_that_corrupts_the_process_is_refused(cli, tmp_path):
    (tmp_path / "meta.py").write_text("import torch\nfrom mine import correct\ntorch.set_default_device('meta')\n")
    done = cli("run", "--case", BAD.id, "--backend", "meta:correct")
    assert (done.returncode, "importing the backend meta:correct left a default device" in done.stderr) == (2, True)


def test_a_worker_dies_with_its_parents_even_if_both_are_killed(cli, tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import os, pathlib, time\n"
        "def kernel(q, k, v):\n"
        "    pathlib.Path('pids').write_text(f'{os.getpid()} {os.getppid()}')\n"
        "    time.sleep(600)\n"
    )
    process, pids = cli("run", "--case", BAD.id, "--backend", "stuck:kernel", wait=False), tmp_path / "pids"
    wait_until(lambda: pids.exists() and pids.read_text())
    pid, server = map(int, pids.read_text().split())
    for each in (server, process.pid):
        os.kill(each, signal.SIGSTOP)
    for each in (server, process.pid):
        os.kill(each, signal.SIGKILL)
    process.communicate()
    wait_until(lambda: not is_alive(pid))


def test_the_dropout_test_leaves_the_heap_whole():
    case = Case.from_id("fp32-b1-h2-lq1024-lk9-d8-dv16-dropout:0.25")
    with closing(Worker("cpu", threads=2, timeout=60)) as patient:
        assert [patient.run(Check(case, Target("math"))).status for _ in range(2)] == ["pass"] * 2
