"""A user's Triton kernel runs unedited on a CPU. The patches are global, so each test has its own process."""

import importlib.util
import shutil

import pytest

from folders import TESTS
from sdpa_harness.results.runs import read_run

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

DECLARED = """
import sdpa_harness, tutorial_kernel

limits = dict(equal_lengths=True, length_multiple=128, equal_head_dims=True, contiguous=True)
declare = sdpa_harness.supports(dtypes=["fp16", "bf16"], head_dims=[16, 32, 64, 128], **limits)
attention = declare(tutorial_kernel.attention)
"""

OPERATIONS = """
from sdpa_harness.libraries import triton_on_cpu
triton_on_cpu.enable_on_import()
import pytest, torch, triton, triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

@triton.jit
def add(a, b):
    return a + b

@triton.jit
def compute(X, Described, Out, what: tl.constexpr):
    at = tl.arange(0, 4)
    x = tl.load(X + at)
    if what == "sum": y = tl.sum(x)
    if what == "max": y = tl.max(x)
    if what == "reduce": y = tl.reduce(x, 0, add)
    if what == "cumsum": y = tl.cumsum(x)
    if what == "neg": y = -x
    if what == "fma": y = tl.fma(x, x, x)
    if what == "where": y = tl.where(x > 0, x, 0.5)
    if what == "tanh": y = libdevice.tanh(x.to(tl.float32))
    if what == "pow": y = tl.math.pow(2.0, x)
    if what == "round": y = libdevice.round(x)
    if what == "old max": y = tl.math.max(x, 0)
    if what == "descriptor": y = tl.sum(Described.load([0]))
    if what == "method": y = tl.make_block_ptr(X, (3,), (1,), (0,), (4,), (0,)).load(boundary_check=0)
    if what == "block":
        y = tl.load(tl.make_block_ptr(X, (3,), (1,), (0,), (4,), (0,)).advance((1,)), boundary_check=(0,))
    if what == "atomic":
        tl.atomic_add(Out + at * 0, x)
        y = tl.load(Out)
    if what == "past": y = tl.load(X + at + 1)
    if what == "asm": y = tl.inline_asm_elementwise("", "=r,r", [x], x.dtype, True, 1)
    tl.store(Out + at, y)

def run(what):
    x, out = torch.tensor([1, -2, 3, 0.5], dtype=torch.bfloat16, device="cuda"), torch.zeros(4).bfloat16().cuda()
    compute[(1,)](x, TensorDescriptor.from_tensor(x, [8]), out, what)
    return out.tolist()

assert run("sum") == run("reduce") == run("atomic") == run("descriptor") == [2.5] * 4
assert run("max") == [3] * 4
assert run("cumsum") == [1, -1, 2, 2.5]
assert run("neg") == [-1, 2, -3, -0.5]
assert run("fma") == [2, 2, 12, 0.75]
assert run("where") == [1, 0.5, 3, 0.5]
assert run("tanh") == torch.tensor([1, -2, 3, 0.5]).tanh().bfloat16().tolist()
assert run("pow") == [2, 0.25, 8, 1.4140625]
assert run("round") == [1, -2, 3, 1]
assert run("old max") == [1, 0, 3, 0.5]
assert run("method") == [1, -2, 3, 0]
assert run("block") == [-2, 3, 0, 0]
pytest.raises(Exception, run, "past").match("reads outside its tensors")
pytest.raises(NotImplementedError, run, "asm")

@torch.jit.script
def scripted(x):
    return x + torch.ones(2)

assert scripted(torch.ones(2)).tolist() == [2, 2]
with torch.device("meta"):
    assert torch.empty(1).is_meta
print(triton.runtime.driver.active.get_current_target().backend, torch.cuda.get_device_capability())
print(torch.cuda.get_device_properties(0).multi_processor_count, torch.ones(1).is_cuda, torch.cuda.is_available())
"""


@pytest.fixture(autouse=True)
def tutorial(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    shutil.copy(TESTS / "tutorial_kernel.py", tmp_path)
    (tmp_path / "declared.py").write_text(DECLARED)


@pytest.mark.parametrize(("arch", "answer"), [("", "cuda (8, 0)"), ("gfx942", "hip (9, 4)")])
def test_bf16_operations_and_questions_about_the_device(program, tmp_path, monkeypatch, arch, answer):
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", arch)
    (tmp_path / "operations.py").write_text(OPERATIONS)
    done = program("operations")
    assert done.stdout == f"{answer}\n108 True False\n", done.stderr


def test_the_tutorial_kernel_passes_and_a_read_past_its_tensors_is_named(cli, tmp_path):
    # The first configurations fail a static assertion at this head dim.
    right, ragged = "bf16-b1-h1-lq128-lk128-d16-causal-grad:qkv", "fp16-b1-h1-lq20-lk20-d64"
    cli("run", "--backend=tutorial_kernel:attention", f"--case={right}", f"--case={ragged}", "--out=out")
    passed, failed = read_run(tmp_path / "out").results
    assert (passed.status, passed.kernel) == ("pass", "triton-interpreter")
    assert "reads outside its tensors" in failed.findings[0].message
    assert any("in _forward: q = tl.load(" in frame for frame in failed.findings[0].frames[-2:])


def test_host_code_sees_cuda_though_another_module_has_imported_the_kernel_first(cli, tmp_path):
    host = "import declared\nattention = lambda q, k, v: q.is_cuda and declared.attention(q, k, v, False, 0.125)"
    (tmp_path / "host.py").write_text(host)
    done = cli("run", "--backend=declared:attention", "--backend=host:attention", "--case=fp16-b1-h1-lq128-lk128-d64")
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_one_declaration_and_one_command_give_it_a_hundred_checks(cli, tmp_path):
    done = cli("run", "--backend=declared:attention", "--out=out")
    passed = [each.case for each in read_run(tmp_path / "out").results if each.status == "pass"]
    assert done.returncode == 0, done.stdout
    assert len(passed) >= 100
    assert sum(case.startswith("bf16") for case in passed) >= 30


@pytest.mark.slow
def test_a_reproduction_runs_it_in_the_interpreter_too(cli, tmp_path):
    kernel = tmp_path / "tutorial_kernel.py"
    kernel.write_text(kernel.read_text().replace("(out / total[:, None])", "(out / (total[:, None] + 1))"))
    done = cli("shrink", "bf16-b1-h1-lq128-lk128-d64", "--backend=declared:attention", "--out=out")
    assert "which ends in: AssertionError: out is off by" in done.stdout, done.stdout + done.stderr
