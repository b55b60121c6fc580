"""The command's program gets what it would get without us, and an earlier capture outlives a run that went badly."""

import contextlib
import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from sdpa_cases import suite
from sdpa_harness import capture
from warm_python import SOURCE_PATH

START = """
import os, resource, signal, sys, torch
def call(length):
    x = torch.linspace(-1, 1, length * 64).view(1, 1, length, 64)
    return torch.nn.functional.scaled_dot_product_attention(x, x, x).sum().item()
"""


@pytest.fixture
def earlier(tmp_path):
    """Makes a good capture, and returns a function that tells whether it is still the same."""

    def content():
        return {file: file.read_bytes() for file in [path, *tmp_path.glob("capture.values/*")]}

    with capture(path := tmp_path / "capture.jsonl", values=True):
        for length in range(1, 7):
            F.scaled_dot_product_attention(*torch.ones(3, 1, 1, length, 8))
    before = content()
    assert len(before) == 7
    return lambda: content() == before


@pytest.fixture
def captured(cli, tmp_path):
    def run(script, *options):
        (tmp_path / "script.py").write_text(START + script)
        return cli("capture", *options, "--", sys.executable, "script.py")

    return run


def test_a_program_that_raises_leaves_the_earlier_capture(earlier, captured, tmp_path):
    done = captured("call(9); 1 / 0", "--values")
    assert (done.returncode, earlier(), len(suite(tmp_path / "capture.partial.jsonl"))) == (2, True, 1)
    assert "run --suite capture.partial.jsonl" in done.stdout


@pytest.mark.parametrize("rank", [{}, {"RANK": "0", "WORLD_SIZE": "2"}], ids=["alone", "as a rank"])
@pytest.mark.parametrize(
    ("error", "is_kept"),
    [(ValueError(), True), (KeyboardInterrupt(), True), (SystemExit(3), True), (SystemExit(0), False)],
)
def test_a_block_that_raises_leaves_the_earlier_capture(error, is_kept, rank, earlier, tmp_path, monkeypatch):
    def fail():
        F.scaled_dot_product_attention(*torch.ones(3, 1, 1, 9, 8))
        raise error

    for name, value in rank.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(type(error)), capture(tmp_path / "capture.jsonl", values=True) as result:
        fail()
    assert (earlier(), result.exit_code, len(suite(result.path))) == (is_kept, 2 if is_kept else 0, 1)


def test_a_run_without_a_call_leaves_an_earlier_partial_capture(earlier, tmp_path):
    for calls in (1, 0):
        with contextlib.suppress(ZeroDivisionError), capture(tmp_path / "capture.jsonl"):
            _ = [F.scaled_dot_product_attention(*torch.ones(3, 1, 1, 9, 8)) for _ in range(calls)], 1 / 0
    assert (earlier(), len(suite(tmp_path / "capture.partial.jsonl"))) == (True, 1)


# A limit on the size of files cuts a write short and fails the next, as a full disk does.
FILLS = "resource.setrlimit(resource.RLIMIT_FSIZE, ({}, resource.RLIM_INFINITY))\n"


@pytest.mark.parametrize(("room", "options"), [(0, []), (500, ["--check"]), (9000, ["--values"])])
def test_a_full_disk_harms_neither_the_program_nor_the_earlier_capture(
    room, options, earlier, captured, program, tmp_path
):
    calls = "total = sum(call(17 * step % 101 + 1) for step in range(40))"
    script = ["call(200)", FILLS.format(room), calls, FILLS.format("resource.RLIM_INFINITY"), "print(total)"]
    done = captured("\n".join(script), *options)
    assert (done.returncode, earlier()) == (2, True)
    assert done.stdout.splitlines()[0] == program("script").stdout.strip()
    assert "INCOMPLETE: the capture is incomplete: File too large" in done.stdout
    assert all(case.inputs() for case in suite(tmp_path / "capture.partial.jsonl"))  # No line is torn.


@pytest.mark.parametrize("kernel", ["correct", "unscaled"])
def test_a_block_on_a_full_disk_still_judges(kernel, earlier, program, tmp_path):
    (tmp_path / "script.py").write_text(f"""{START}
import contextlib, mine, sdpa_harness
{FILLS.format(0)}
with contextlib.suppress(sdpa_harness.WrongCall):
    with sdpa_harness.capture(check=True, keep_going=True, backend="mine:{kernel}") as result:
        call(8), call(9)
{FILLS.format("resource.RLIM_INFINITY")}
print(result.exit_code, result.judged, result.failed)
""")
    done = program("script")
    assert (done.stdout.strip(), earlier()) == ("2 2 0" if kernel == "correct" else "1 2 2", True)


def test_a_block_starts_on_a_disk_that_takes_no_new_file(path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    for name in ("write_bytes", "mkdir"):
        monkeypatch.setattr(Path, name, refuse)
    with capture(path, check=True) as result:
        F.scaled_dot_product_attention(*torch.ones(3, 1, 1, 9, 8))
    assert (result.exit_code, result.judged, "Disk quota exceeded" in result.verdict) == (2, 1, True)


def test_the_folder_for_temporary_files_is_not_used(path, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with capture(path, check=True, values=True) as result:
        F.scaled_dot_product_attention(*torch.ones(3, 1, 1, 9, 8))
    assert (result.exit_code, sorted(each.name for each in tmp_path.iterdir())) == (0, ["calls.jsonl", "calls.values"])


def test_a_program_may_clear_the_folder_of_its_capture(captured):
    done = captured("import shutil; call(3); shutil.rmtree('out'); print(call(4) is not None)", "--out=out/calls.jsonl")
    assert (done.returncode, done.stdout.splitlines()[0], "is incomplete" in done.stdout) == (2, "True", True)


def test_a_child_that_cannot_record_goes_on(captured):
    child = "import sys; sys.modules['msgspec'] = None; import torch; print('child ran')"
    done = captured(f"import subprocess; call(3); subprocess.run([sys.executable, '-c', {child!r}], check=True)")
    assert (done.returncode, "child ran" in done.stdout, "install sdpa-harness" in done.stdout) == (2, True, True)


def test_the_compiler_is_the_programs_to_import(captured):
    script = """
call(8)
print([name for name in ("torch._dynamo", "torch._inductor", "torch._functorch.config") if name in sys.modules])
os.environ["TORCH_COMPILE_DISABLE"] = "1"
print(torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(torch.zeros(())))
print(torch._dynamo.config.disable)
"""
    done = captured(script, "--check")
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "[]")
    assert torch.__version__ < "2.7" or done.stdout.splitlines()[1:3] == ["tensor(0.)", "True"]


def test_compiled_code_is_watched_when_the_compiler_comes_later(captured):
    script = """
def attention(x):
    torch._dynamo.graph_break()
    return torch.nn.functional.scaled_dot_product_attention(x, x, x) + 1
call(8)
torch.compile(attention, backend="aot_eager")(torch.ones(1, 1, 4, 8))
torch.compile(torch.compiler.disable(attention, recursive=False), backend="aot_eager")(torch.ones(1, 1, 4, 8))
print(torch._dynamo.utils.counters["stats"]["unique_graphs"])
"""
    done = captured(script, "--check")
    assert (done.stdout.splitlines()[0], "calls seen: 3; judged: 3," in done.stdout) == ("1", True)


def test_the_program_inherits_what_the_shell_has_opened(cold_start, tmp_path):
    line = f"'{sys.executable}' -m sdpa_harness capture -- cat <(echo from a pipe)"
    environ = os.environ | {"PYTHONPATH": SOURCE_PATH}
    done = subprocess.run(["bash", "-c", line], cwd=tmp_path, env=environ, capture_output=True, text=True)
    assert done.stdout.splitlines()[0] == "from a pipe"


WAITS = """
import time
received = []
for number in (signal.SIGUSR1, signal.SIGHUP, signal.SIGTERM, signal.SIGINT):
    signal.signal(number, lambda number, _: received.append(number) or print(number, flush=True))
call(8)
print("ready", flush=True)
sys.stdin.readline()
time.sleep(0.5)  # A signal that is passed on needlessly would come by now.
print(len(received))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("send", "start"),
    [(os.kill, ""), (os.killpg, ""), (os.killpg, "os.setpgid(0, 0)")],
    ids=["to us", "to the whole job", "to a group that the program has left"],
)
@pytest.mark.parametrize(
    ("numbers", "code"), [([signal.SIGUSR1, signal.SIGHUP], 0), ([signal.SIGINT, signal.SIGINT, signal.SIGTERM], 2)]
)
def test_a_signal_reaches_the_program_once(send, start, numbers, code, cold_start, earlier, tmp_path):
    (tmp_path / "script.py").write_text(START + start + WAITS)
    command = [sys.executable, "-m", "sdpa_harness", "capture", "--check", "--", sys.executable, "script.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environ = os.environ | {"PYTHONPATH": SOURCE_PATH}
    with subprocess.Popen(command, cwd=tmp_path, env=environ, start_new_session=True, **pipes) as job:
        assert job.stdout.readline() == "ready\n"
        for number in numbers:
            send(job.pid, number)
            assert job.stdout.readline() == f"{int(number)}\n"
        output = job.communicate("\n")[0].splitlines()
    assert (output[0], job.returncode, earlier()) == (str(len(numbers)), code, code == 2)
    assert output[-1].startswith(f"INCOMPLETE: the program was stopped by {numbers[0].name}" if code else "OK")


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="this needs torch 2.9")
def test_a_cpp_plugin_that_is_loaded_later_is_judged(captured, tmp_path):
    from torch.utils import cpp_extension

    (tmp_path / "plugin.cpp").write_text("""
#include <ATen/core/Tensor.h>
#include <torch/library.h>
at::Tensor values(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const std::optional<at::Tensor>&,
                  double, bool, std::optional<double>, bool) { return v.clone(); }
TORCH_LIBRARY_IMPL(aten, AutogradCPU, m) { m.impl("scaled_dot_product_attention", values); }
""")
    flags = [
        *(f"-I{each}" for each in cpp_extension.include_paths()),
        *(f"-L{each}" for each in cpp_extension.library_paths()),
    ]
    build = ["c++", "-std=c++20", "-shared", "-fPIC", "plugin.cpp", "-o", "plugin.so", *flags, "-ltorch_cpu", "-lc10"]
    subprocess.run(build, cwd=tmp_path, check=True)
    done = captured("call(4); torch.ops.load_library('plugin.so'); call(8)", "--check")
    assert (done.returncode, "kernel: registered" in done.stdout, "calls seen: 2" in done.stdout) == (1, True, True)
