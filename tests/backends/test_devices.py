"""What differs between accelerators. Each fake stands in for one that torch would report."""

import os
import re
import sys
import types
import warnings
from contextlib import closing

import pytest
import torch
import torch.nn.functional as F

import sample_kernels
from builders import accept, check_here, judge, make_environment, make_result, make_run, review, store
from sdpa_cases import Case
from sdpa_harness import devices, packed, supports
from sdpa_harness.backends import environment, torch_kernels
from sdpa_harness.checks.check import Check
from sdpa_harness.errors import UsageError
from sdpa_harness.libraries.pytorch import packed_attention
from sdpa_harness.libraries.vllm import vllm_attention
from sdpa_harness.results.baseline import find_baseline
from sdpa_harness.results.known_issues import KnownIssue
from sdpa_harness.runner import process, worker
from sdpa_harness.targets import Target
from warm_python import REAL_PYTHON


@pytest.mark.parametrize("reported", ["mps", "xpu", None])
def test_the_default_device_is_the_accelerator_that_torch_reports(monkeypatch, reported):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: bool(reported))
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(reported))
    monkeypatch.setattr(torch.xpu, "set_device", lambda index: None)
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.tensor([1]))
    assert devices.open_device(None).type == (reported or "cpu")


def test_an_older_torch_is_asked_about_each_accelerator(monkeypatch):
    monkeypatch.delattr(torch, "accelerator")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    assert devices.accelerator() == "xpu"


@pytest.mark.parametrize(
    ("kind", "chip", "platform"),
    [
        ("mps", "Apple M3 Max", "mps-apple-m3-max"),
        ("xpu", "Intel(R) Arc(TM) B580 Graphics", "xpu-intel-arc-b580-graphics"),
        ("xpu", "Intel(R) Graphics [0xe20b] / 2", "xpu-intel-graphics-0xe20b-2"),
        ("npu", "Ascend910B3", "npu-ascend910b3"),
    ],
)
def test_a_platform_is_named_after_its_chip(monkeypatch, kind, chip, platform):
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: chip)
    monkeypatch.setattr(torch, kind, types.SimpleNamespace(get_device_name=lambda index: chip), raising=False)
    found = environment.describe_environment(types.SimpleNamespace(type=kind, index=None))
    assert (found.platform, found.details["gpu"]) == (platform, chip)


def test_what_was_stored_for_a_whole_family_of_chips_still_applies(tmp_path):
    old, new = (make_run(make_result("fail"), platform=name) for name in ("mps", "mps-apple-m3"))
    accept(old, tmp_path)
    assert judge(new, find_baseline(str(tmp_path), "mps-apple-m3")).outcome.exit_code == 0
    other = make_run(make_result(backend="math"), platform="mps-apple-m3")
    accept(other, tmp_path)
    own = find_baseline(str(tmp_path), "mps-apple-m3")
    assert (own.path.name, len(own.results)) == ("mps-apple-m3.jsonl", 2)
    accept(new, tmp_path / "mps.jsonl")
    issue = KnownIssue(id="a", explanation="", backends=["math"], findings=["mismatch"], platforms=["mps", "cuda-sm90"])
    names = ["mps-apple-m3", "cuda-sm90", "cuda-sm90-fa3", "xpu-mps"]
    assert [issue.applies_in(make_environment(platform=name)) for name in names] == [True, True, False, False]


def test_a_stand_ins_run_is_no_baseline_for_hardware(tmp_path):
    store(make_run(make_result("fail"), platform="cuda-sm90-stand-in"), tmp_path)
    assert find_baseline(str(tmp_path), "cuda-sm90-stand-in")
    with pytest.raises(UsageError, match="emulated"):
        find_baseline(str(tmp_path), "cuda-sm90")


def _like_xpu(query, key, value):
    aten = torch.ops.aten
    if torch._C._get_overrideable_sdp_enabled():
        return aten._scaled_dot_product_fused_attention_overrideable(query, key, value)
    if torch.backends.cuda.flash_sdp_enabled():
        return aten._scaled_dot_product_flash_attention(query, key, value)
    if torch.backends.cuda.cudnn_sdp_enabled():
        raise RuntimeError("No available kernel. Aborting execution.")
    return aten._safe_softmax(query, -1)  # It falls back from efficient attention.


@pytest.mark.parametrize(
    ("dispatch", "offered"),
    [
        (_like_xpu, ["math", "flash", "overrideable", "default"]),
        (lambda *tensors: torch.ops.aten._scaled_dot_product_attention_math_for_mps(*tensors), ["math", "default"]),
        (lambda *tensors: torch.ops.aten._cudnn_attention_backward.default, ["default"]),
    ],
    ids=["xpu", "mps", "one that ignores the switches"],
)
def test_an_accelerator_is_offered_the_kernels_that_torch_can_force_there(monkeypatch, dispatch, offered):
    monkeypatch.setattr(F, "scaled_dot_product_attention", dispatch)
    device = torch.device("meta")
    assert [each.name for each in torch_kernels.BACKENDS if not each._probe(device)] == offered


def test_a_kernel_that_declines_in_deterministic_mode_still_meets_the_invariants():
    def loses_nan(*tensors):
        if torch.are_deterministic_algorithms_enabled():
            raise NotImplementedError("it is not deterministic")
        return sample_kernels.correct(*tensors).nan_to_num()

    assert [finding.kind for finding in check_here(loses_nan).findings] == ["nan_lost"]


def test_a_device_that_narrows_float64_does_not_support_it(monkeypatch):
    monkeypatch.setattr(torch, "empty", lambda size, dtype, device: torch.zeros(size))
    assert "into torch.float32" in devices.why_dtype_unsupported(torch.float64, torch.device("cpu"))
    assert devices.reference_device(torch.device("cuda")).type == "cpu"


def test_where_a_fork_is_unsafe_a_worker_is_a_new_program(monkeypatch):
    as_on_macos = f"sys.modules[main.__module__]._FORK_IS_UNSAFE = True; sys.executable = {REAL_PYTHON!r}"
    start = process._BOOTSTRAP.replace("; main(", f"; {as_on_macos}; main(")
    monkeypatch.setattr(process, "_BOOTSTRAP", start)
    with closing(worker.Worker("cpu", threads=1, timeout=60)) as one:
        checks = [Check(Case.of(q_len=rows), Target("sample_kernels:segfaults")) for rows in (4, 5)]
        assert one.run(checks[0]).status == "pass"
        with open(f"/proc/{one._pid}/cmdline") as words:
            assert "import work" in words.read()
        assert one.run(checks[1]).status == "crash"


@pytest.mark.parametrize(("built", "platform"), [(True, "rocm-gfx942-ck"), (False, "rocm-gfx942")])
def test_asking_for_ck_in_a_build_without_it_is_refused(monkeypatch, built, platform):
    gpu = types.SimpleNamespace(name="A GPU", gcnArchName="gfx942:xnack-")
    monkeypatch.setenv("TORCH_ROCM_FA_PREFER_CK", "1")
    monkeypatch.setattr(torch.version, "hip", "7.14")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(torch.backends.cuda, "preferred_rocm_fa_library", lambda: torch._C._ROCmFABackend.Ck)
    monkeypatch.setattr(torch.backends.cuda, "is_ck_sdpa_available", lambda: built)
    assert environment.describe_environment(torch.device("cuda")).platform == platform
    if built:
        environment.require_chosen_kernels(torch.device("cuda"))
    else:
        with pytest.raises(UsageError, match="would run AOTriton"):
            environment.require_chosen_kernels(torch.device("cuda"))


@pytest.mark.parametrize(
    ("library", "message", "status"),
    [
        ("AOTriton", "[ROCm] mha_varlen_fwd: seqused_k must be nullopt", "unsupported"),
        ("AOTriton", "[ROCm] mha_varlen_fwd: block_table_ must be nullopt", "unsupported"),
        ("AOTriton", "HIP error: invalid argument", "error"),
        ("Ck", "k must have shape (total_k, num_heads_k, head_size_og)", "unsupported"),
    ],
)
def test_rocms_refusal_of_a_paged_cache_is_a_decline(monkeypatch, library, message, status):
    def refuses(*args, **kwargs):
        raise RuntimeError(message)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", refuses)
    monkeypatch.setattr(torch.version, "hip", "7.14")
    monkeypatch.setattr(
        torch.backends.cuda, "preferred_rocm_fa_library", lambda: getattr(torch._C._ROCmFABackend, library)
    )
    kernel = packed()(lambda *tensors: packed_attention.varlen(*tensors))
    assert check_here(kernel, dtype="fp16", requests="1x9", block=256).status == status


@pytest.mark.parametrize(("declared", "asked"), [(None, "ieee highest"), ("tf32", "None high")])
def test_float32_is_multiplied_in_full_precision_unless_a_kernel_declares_less(declared, asked):
    @supports(precision=declared)
    def tells(*tensors):
        raise NotImplementedError(f"{os.environ.get('TRITON_F32_DEFAULT')} {torch.get_float32_matmul_precision()}")

    torch.set_float32_matmul_precision("medium")
    try:
        assert check_here(tells).reason == asked
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.slow
def test_every_product_of_xla_asks_for_full_precision():
    jax = pytest.importorskip("jax")
    from sdpa_harness.libraries.jax import jax_attention

    inputs = Case.of().inputs()
    settings, tensors = jax_attention._xla_arguments("xla", inputs.q, inputs.k, inputs.v)
    forms = {name: jax.ShapeDtypeStruct(tuple(each.shape), "float32") for name, each in tensors.items()}
    forward, backward = jax_attention._jitted(jax_attention._xla_kernel, settings)
    for traced in (forward.trace(forms), backward.trace(forms, {}, forms["q"])):
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert text.count("stablehlo.dot_general") == text.count("precision = [HIGHEST, HIGHEST]") >= 2


@pytest.mark.slow
def test_onnxruntimes_cuda_provider_is_asked_for_full_precision(monkeypatch):
    runtime = pytest.importorskip("onnxruntime")
    from sdpa_harness.libraries.onnx import onnx_attention

    monkeypatch.setattr(runtime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(runtime, "InferenceSession", lambda model, options, providers, **_: providers)
    providers = onnx_attention._session.__wrapped__(b"", torch.device("cuda:1"))
    assert providers == [("CUDAExecutionProvider", {"device_id": 1, "use_tf32": 0})]


@pytest.mark.parametrize(("capability", "is_declined"), [((8, 0), True), ((8, 9), False)])
def test_vllm_declines_an_fp8_cache_before_sm89(monkeypatch, capability, is_declined):
    class OnGpu(torch.Tensor):
        is_cuda, is_cpu = True, False

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setitem(sys.modules, "vllm", None)  # A call that is not declined goes on to import it.
    query, cache = torch.zeros(1, 1, 16).as_subclass(OnGpu), torch.zeros(1, 16, 1, 16, dtype=torch.float8_e4m3fn)
    with pytest.raises(NotImplementedError if is_declined else ImportError):
        vllm_attention.attention(query, cache, cache, query, types.SimpleNamespace(block_table=torch.zeros(1, 1)))


class _NoRuntimeError(Exception):
    """onnxruntime's exceptions derive from Exception alone."""


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (RuntimeError("Triton Error [CUDA]: out of memory"), "out_of_memory"),
        (RuntimeError("Triton Error [HIP]:  Code: 2, Messsage: out of memory"), "out_of_memory"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), "out_of_memory"),
        (_NoRuntimeError("BFCArena: Failed to allocate memory for requested buffer of size 8"), "out_of_memory"),
        (ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes."), "out_of_memory"),
        (RuntimeError("out of resource: shared memory, Required: 131072, Hardware limit: 101376"), "error"),
        (RuntimeError("RESOURCE_EXHAUSTED: Shared memory size limit exceeded"), "error"),
        (RuntimeError("the block table points out of memory"), "error"),
    ],
)
def test_a_librarys_lack_of_memory_is_not_the_kernels_error(error, status):
    def raises(*tensors):
        raise error

    assert check_here(raises).status == status


def test_a_switch_that_keeps_a_backend_off_is_named_first(monkeypatch):
    def refuses(*tensors):
        for text in (
            "Flash Efficient attention on Current AMD GPU is still experimental."
            " Enable it with TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1.",
            "Memory efficient kernel not used because:",
            "Memory Efficient attention has been runtime disabled.",
            "Flash attention kernel not used because:",
        ):
            warnings.warn(text, stacklevel=1)
        raise RuntimeError("No available kernel. Aborting execution.")

    monkeypatch.setattr(torch, "_fused_sdp_choice", refuses)
    monkeypatch.setattr(torch_kernels, "_simplest_call", lambda device: ())
    run = make_run(make_result(backend="math"), platform="rocm-gfx1150")
    for backend in torch_kernels.BACKENDS:
        if backend.name in ("cpu", "flash"):
            run.header.unavailable[backend.name] = backend._probe(torch.device("cuda"))
    assert re.match("unavailable: flash .*TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1", review(run).not_tested[0])
