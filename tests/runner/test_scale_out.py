import re
import socket
import subprocess
import sys
from pathlib import Path

import execnet
import pytest
import torch
from msgspec.structs import replace

from builders import make_result, make_run
from folders import ROOT, TESTS
from sdpa_cases import grid
from sdpa_harness.devices import open_device
from sdpa_harness.errors import UsageError
from sdpa_harness.results.runs import merge_shards, read_run

pytest_plugins = ["builders"]

CASES = [case.id for case in grid(dtype=["bf16", "fp32"], q_len=[20, 70], grads="qkv", v_layout="bshd")]
CHOSEN = [word for case in CASES for word in ("--case", case)]
CHOSEN += ["--backend", "cpu", "--device", "cpu"]


def test_shards_and_a_resumed_run_give_the_file_of_a_serial_run(cli_here, tmp_path):
    def stored(folder):
        return re.sub('"started":"[^"]+"', '"started":null', (tmp_path / folder / "results.jsonl").read_text())

    cli_here("run", *CHOSEN, "--jobs", 1, "--out", "serial")
    serial = stored("serial")
    for index in (1, 2):
        cli_here("run", *CHOSEN, "--shard", f"{index}/2", "--out", f"shard{index}")
    assert cli_here("merge", "shard2", "shard1", "--out", "merged").returncode == 0
    assert stored("merged") == serial

    # As a kill leaves it: an open header, and a torn line. One result is marked, to see that it is kept.
    header, *lines = serial.splitlines(True)
    header = re.sub('"complete":true,"checks":[0-9]+', '"complete":false', header)
    marked = lines[0].replace('"log":null', '"log":"kept"')
    (tmp_path / "merged/results.jsonl").write_text("".join([header, marked, *lines[1:5], lines[5][:30]]))
    assert cli_here("compare", "serial", "merged").returncode == 2
    assert cli_here("run", *CHOSEN, "--out", "merged", "--resume").returncode == 0
    assert stored("merged") == serial.replace(lines[0], marked)

    refused = cli_here("run", *CHOSEN[2:], "--out", "serial", "--resume")
    assert (refused.returncode, "a check that this run lacks" in refused.stderr) == (2, True)
    assert stored("serial") == serial


def shard(name, case, backend="cpu", **fields):
    run = make_run(make_result(case=case, backend=backend), **fields)
    run.header = replace(run.header, shard=name)
    return run


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (None, "missing shard 2/2"),
        (shard("1/2", CASES[1]), "a and b are both shard 1/2"),
        (shard("2/3", CASES[1]), "b is shard 2/3, and a is one of 2"),
        (shard("2/2", CASES[1], complete=False), "b did not finish"),
        (shard("2/2", CASES[1], torch="2.14.0"), "torch 2.14.0, not 2.13.0+cpu"),
        (shard("2/2", CASES[1], rules={"baseline_file": "old.jsonl"}), "baseline and known issues ['old.jsonl']"),
        (shard("2/2", CASES[1], details={"triton": "3.9"}), "triton 3.9, not None"),
        (shard("2/2", CASES[0]), "two shards hold cpu on"),
        (shard("2/2", CASES[1], backend="math"), "different backends"),
    ],
)
def test_shards_that_are_no_whole_run_are_refused(second, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        merge_shards({Path("a"): shard("1/2", CASES[0]), **({Path("b"): second} if second else {})})


def test_workers_take_the_gpus_of_one_model_in_turn(monkeypatch):
    models, chosen = ["H100", "T4", "H100"], []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(models))
    monkeypatch.setattr(torch.cuda, "get_device_name", models.__getitem__)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.tensor([1]))
    for name, slot in (("cuda", 0), ("cuda", 1), ("cuda", 2), ("cuda:1", 0), ("cuda:1", 1)):
        open_device(name, slot)
    assert chosen == [0, 2, 0, 1, 1]


@pytest.mark.gpu
def test_each_gpu_gets_a_worker():
    last = torch.cuda.device_count() - 1
    open_device("cuda", last)
    assert torch.empty(1, device="cuda").device.index == last
    open_device("cuda", 0)


def test_a_remote_worker_reports_to_a_controller_that_has_no_torch(program, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    roots = [str(ROOT / root) for root in ("harness", "cases")]
    start = f"import runpy, sys; sys.path[:0] = {roots}; sys.argv[:] = ['', {address!r}]; "
    script = Path(execnet.__file__).parent / "script/socketserver.py"
    (remote := tmp_path / "remote").mkdir()
    (checks := tmp_path / "checks").mkdir()
    (checks / "test_matrix.py").write_text((TESTS / "conformance/test_matrix.py").read_text())
    (tmp_path / "torch.py").write_text("raise ImportError")
    command = [sys.executable, "-u", "-c", f"{start}runpy.run_path({str(script)!r}, run_name='__main__')"]
    with subprocess.Popen(command, cwd=remote, stdout=subprocess.PIPE, text=True) as gateway:
        try:
            assert "Accept" in gateway.stdout.readline()
            options = ["--dist=load", f"--tx=socket={address}//chdir={remote}", f"--rsyncdir={checks}", checks]
            done = program(
                "pytest", "-p", "sdpa_harness.pytest_plugin", *options, f"--sdpa-case={CASES[0]}", "--sdpa-out=out"
            )
        finally:
            gateway.kill()
    assert done.returncode == 0, done.stdout + done.stderr
    run = read_run(tmp_path / "out")
    assert (run.header.environment.torch, run.header.complete) == (torch.__version__, True)
    assert [result.status for result in run.results] == ["pass"] * 7
