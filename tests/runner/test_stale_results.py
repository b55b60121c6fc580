"""No earlier result passes for a new one, and no command destroys what it has not replaced."""

import shutil
import signal
import subprocess
import sys

import pytest
from msgspec.structs import replace

from builders import CASE, make_result, make_run, store
from processes import wait_until
from sdpa_cases import Case
from sdpa_harness.results.records import Code
from sdpa_harness.results.runs import claim_folder, read_run, results_to_keep

pytest_plugins = ["builders"]

FIVE_ROWS = Case.of(q_len=5).id
EARLIER_CAPTURE = '{"schema": 1, "format": "capture"}\n'


@pytest.fixture
def resume(cli_here):
    """Resumes a run of one case on the CPU."""
    return lambda *words: cli_here("run", "--case", CASE, "--device", "cpu", "--out", "out", "--resume", *words)


@pytest.mark.parametrize("mistake", [["--backend", "absent:kernel"], ["--suite", "smok"], ["--timeout", "0"]])
def test_a_run_that_cannot_start_sets_the_earlier_one_aside(cli_here, tmp_path, mistake):
    earlier = read_run(store(make_run(make_result()), tmp_path / "out"))
    (tmp_path / "out/report.md").write_text("# SDPA harness: OK")
    assert cli_here("run", *mistake, "--out", "out").returncode == 2
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".replaced"]
    assert cli_here("report", "out").returncode == 2
    assert read_run(tmp_path / "out/.replaced") == earlier


def test_a_report_that_fails_leaves_no_earlier_one(cli_here, tmp_path):
    store(make_run(make_result()), tmp_path / "run")
    assert cli_here("report", "run", "--out", "report").returncode == 0
    assert cli_here("report", "absent", "--out", "report").returncode == 2
    assert list((tmp_path / "report").iterdir()) == []


def test_resuming_makes_the_results_of_an_edited_kernel_again(resume, tmp_path):
    """The kernel imports a module when it is called, and its package has no __init__.py."""
    (tmp_path / "space/tuning").mkdir(parents=True)
    kernels, table = tmp_path / "space/kernels.py", tmp_path / "space/tuning/table.py"
    kernels.write_text(
        "import mine\nFACTOR = 1\ndef kernel(q, k, v):\n    from space.tuning import table\n"
        "    return mine.correct(q, k, v) * FACTOR * table.FACTOR\n"
    )
    table.write_text("FACTOR = 1\n")
    words = ("--backend", "space.kernels:kernel", "--backend", "math")
    assert resume(*words).returncode == 0
    for path, factor, exit_code in ((kernels, "2.0", 1), (table, "0.5", 0)):
        path.write_text(path.read_text().replace("FACTOR = 1", f"FACTOR = {factor}"))
        done = resume(*words)
        assert (done.returncode, "1 results are made again" in done.stderr) == (exit_code, True)


@pytest.mark.parametrize("baseline", ["out", "./out/results.jsonl", "link"])
def test_a_run_does_not_overwrite_its_own_baseline(cli_here, tmp_path, baseline):
    earlier = read_run(store(make_run(make_result()), tmp_path / "out"))
    (tmp_path / "link").symlink_to("out")
    done = cli_here("run", "--case", CASE, "--baseline", baseline, "--out", "out")
    assert (done.returncode, "would overwrite it" in done.stderr) == (2, True)
    assert read_run(tmp_path / "out") == earlier


def test_one_run_at_a_time_writes_to_a_folder(cli, cli_here, tmp_path):
    first = cli("run", "--case", FIVE_ROWS, "--backend", "mine:hangs", "--out", "out", wait=False)
    wait_until((tmp_path / "out/results.jsonl").exists)
    second = cli_here("run", "--case", CASE, "--out", "out")
    first.kill()
    first.communicate()
    assert (second.returncode, "another command is writing" in second.stderr) == (2, True)
    assert cli_here("run", "--case", CASE, "--device", "cpu", "--out", "out").returncode == 0


def test_a_killed_capture_leaves_the_one_before_it(cli, tmp_path):
    call = "import os, torch; x = torch.ones(1, 1, 7, 8); torch.nn.functional.scaled_dot_product_attention(x, x, x)"
    (tmp_path / "capture.jsonl").write_text(EARLIER_CAPTURE)
    done = cli("capture", "--", sys.executable, "-c", f"{call}; os.kill(os.getppid(), {signal.SIGKILL.value})")
    assert done.returncode != 0
    assert (tmp_path / "capture.jsonl").read_text() == EARLIER_CAPTURE
    assert "lq7" in (tmp_path / "capture.partial.jsonl").read_text()


@pytest.mark.parametrize("script", ["kill -9 $$", "sh -c 'kill -9 $$'; exit $?"], ids=["itself", "under a shell"])
def test_a_killed_program_leaves_the_earlier_capture(cli, tmp_path, script):
    (tmp_path / "capture.jsonl").write_text(EARLIER_CAPTURE)
    assert cli("capture", "--", "sh", "-c", script).returncode == 2
    assert (tmp_path / "capture.jsonl").read_text() == EARLIER_CAPTURE


def test_a_stored_run_remembers_the_backends_that_it_required(cli_here):
    words = ("--case", Case.of(v_dim=8).id, "--backend", "math", "--backend", "cpu", "--require", "cpu")
    assert cli_here("run", *words, "--device", "cpu", "--out", "out").returncode == 2
    done = cli_here("report", "out")
    assert (done.returncode, "the required backend cpu executed nothing" in done.stdout) == (2, True)


@pytest.fixture
def compiled_kernel(tmp_path):
    """The kernel's factor comes from a library, which another one loads on the first call."""
    (tmp_path / "build").mkdir()
    (tmp_path / "native.py").write_text(
        "import ctypes, mine\ndef kernel(q, k, v):\n"
        "    return mine.correct(q, k, v) * ctypes.CDLL('build/outer.so').get()\n"
    )

    def build(name, source, *libraries):
        command = ["gcc", "-shared", "-fPIC", "-o", tmp_path / "build" / name, "-x", "c", "-", "-x", "none", *libraries]
        subprocess.run(command, input=source, text=True, check=True)

    def rebuild(factor):
        build("libattn.so", f"int factor() {{ return {factor}; }}")

    if not (shutil.which("gcc") and sys.platform == "linux"):
        pytest.skip("needs gcc on Linux")
    rebuild(1)
    build("outer.so", "int factor(); int get() { return factor(); }", tmp_path / "build/libattn.so")
    return rebuild


def test_resuming_and_merging_notice_a_library_that_was_rebuilt(cli_here, compiled_kernel):
    words = ("run", "--case", CASE, "--case", FIVE_ROWS, "--backend", "native:kernel", "--guard", "none")
    words += ("--device", "cpu")
    assert cli_here(*words, "--shard", "1/2", "--out", "first").returncode == 0
    done = cli_here(*words, "--shard", "1/2", "--out", "first", "--resume")
    assert (done.returncode, "made again" in done.stderr) == (0, False)
    compiled_kernel(2)
    cli_here(*words, "--shard", "2/2", "--out", "second")
    done = cli_here("merge", "first", "second", "--out", "whole")
    assert (done.returncode, "another build/libattn.so" in done.stderr) == (2, True)
    assert cli_here(*words, "--shard", "1/2", "--out", "first", "--resume").returncode == 1


def test_resuming_notices_a_data_file_or_a_variable(resume, tmp_path, monkeypatch):
    (tmp_path / "tuned.py").write_text(
        "import mine, os\ndef kernel(q, k, v):\n"
        "    try:\n        factor = open('.cache/new.txt').read()\n"
        "    except OSError:\n        factor = os.getenv('LORA_RANK') or open('edited.txt').read()\n"
        "    text = open('edited.txt').read(); open('edited.txt', 'w').write(text)\n"
        "    with open('log.txt', 'a+') as log: print(os.getenv('LOCAL_RANK'), file=log)\n"
        "    return mine.correct(q, k, v) * float(factor)\n"
    )
    (tmp_path / ".cache").mkdir()
    (tmp_path / "edited.txt").write_text("1")
    words = ("--backend", "tuned:kernel")
    assert resume(*words).returncode == 0
    monkeypatch.setenv("LOCAL_RANK", "1")  # It differs from machine to machine, so it does not count.
    assert "made again" not in resume(*words).stderr
    (tmp_path / "edited.txt").write_text("2")
    assert resume(*words).returncode == 1
    monkeypatch.setenv("LORA_RANK", "1")
    assert resume(*words).returncode == 0
    (tmp_path / ".cache/new.txt").write_text("2")
    assert resume(*words).returncode == 1


@pytest.mark.parametrize(("timeout", "kept"), [(60, ["pass", "timeout"]), (600, ["pass"]), (1, [])])
def test_resuming_keeps_only_what_the_new_timeout_cannot_change(tmp_path, timeout, kept):
    results = [make_result(), make_result("timeout", FIVE_ROWS), make_result("out_of_memory", backend="math")]
    run = make_run(*results, rules={"code": Code(harness=1, source=0, binaries=0)})
    with claim_folder(store(run, tmp_path)):
        found, _ = results_to_keep(tmp_path, replace(run.header, timeout=timeout), {each.key for each in results})
    assert sorted(each.status for each in found) == kept
