import functools
import types

import pytest
import torch

import sample_kernels
from builders import check_here, kinds
from sample_kernels import correct
from sdpa_cases import CaseError
from sdpa_harness import packed, supports
from sdpa_harness.backends import CallResult, environment, torch_kernels
from sdpa_harness.backends.declarations import declared_support
from sdpa_harness.backends.loading import BUILT_IN
from sdpa_harness.backends.torch_kernels import KernelWatch, reason_under

GPU_BACKENDS = ["efficient", "flash", "cudnn"]


@pytest.mark.parametrize(
    ("backend", "layout", "kernel"),
    [("math", "bshd", "math"), ("cpu", "bshd", "cpu"), ("default", "bshd", "cpu"), ("default", "stride2", "math")],
)
def test_the_kernel_that_ran_is_recorded(backend, layout, kernel):
    result = check_here(backend, v_layout=layout, grads="qkv")
    assert (result.status, result.kernel) == ("pass", kernel)


def test_torch_gives_the_reason_for_declining_every_time():
    for _ in range(2):
        result = check_here("cpu", v_layout="stride2")
        assert result.status == "unsupported"
        assert "stride 1" in result.reason
        assert "Triggered internally" not in result.reason


def test_a_forced_backend_that_fell_back_has_not_passed(monkeypatch):
    monkeypatch.setattr(
        torch_kernels, "_OnlyKernel", lambda flag: torch.nn.attention.sdpa_kernel(torch_kernels.SDPBackend.MATH)
    )
    assert kinds(check_here("cpu")) == {("wrong_kernel", None)}


def test_an_exception_from_an_eligible_kernel_is_an_error(monkeypatch):
    def missing(*args, **kwargs):
        raise NotImplementedError("no such op")

    monkeypatch.setattr(torch_kernels.F, "scaled_dot_product_attention", missing)
    assert check_here("cpu").status == "error"


@pytest.mark.parametrize("device", ["cpu", "mps", "xpu"])
def test_other_devices_get_math_and_default(device):
    names = ["math", "default", "cpu", *GPU_BACKENDS]
    available = [name for name in names if BUILT_IN[name].why_unavailable(torch.device(device)) is None]
    assert available == (["math", "default", "cpu"] if device == "cpu" else ["math", "default"])


def test_only_the_forced_kernels_reasons_are_kept():
    messages = [
        "Memory efficient kernel not used because: (Triggered internally at sdp_utils.cpp:1.)",
        "Memory Efficient attention has been runtime disabled. (Triggered internally at sdp_utils_cpp.h:2.)",
        "Flash attention kernel not used because:",
        "Flash Attention does not support non-null attn_mask. (Triggered internally at\nsdp_utils_cpp.h:3.)",
        "CuDNN attention kernel not used because:",
        "Torch was not compiled with cuDNN attention.",
    ]
    assert reason_under("flash", messages) == "Flash Attention does not support non-null attn_mask."
    assert reason_under("cudnn", messages) == "Torch was not compiled with cuDNN attention."
    assert reason_under("memory efficient", messages) == "torch gave no reason"


@pytest.mark.parametrize("kernel", GPU_BACKENDS)
def test_gpu_kernels_are_recognised_by_their_op(kernel):
    op = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")
    answer = CallResult()
    q = torch.empty(1, 2, 8, 16, dtype=torch.float16)
    with pytest.raises(RuntimeError, match="stopped before"), KernelWatch(answer, stop=True):
        op(q, q, q, *(() if kernel == "flash" else (None, False)))
    assert answer.kernel == kernel


@pytest.mark.parametrize(("hip", "platform"), [(None, "cuda-sm90"), ("7.0", "rocm-gfx942")])
def test_a_gpu_platform_is_named_after_its_architecture(monkeypatch, hip, platform):
    gpu = types.SimpleNamespace(name="A GPU", major=9, minor=0, gcnArchName="gfx942:sramecc+:xnack-")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert environment.describe_environment(torch.device("cuda")).platform == platform


def test_a_kernels_switches_do_not_reach_other_backends():
    def switches_off(*tensors):
        torch.backends.cuda.enable_flash_sdp(False)
        torch.set_grad_enabled(False)
        return correct(*tensors)

    assert check_here(switches_off).status == "pass"
    result = check_here("default", grads="qkv")
    assert (result.status, result.kernel) == ("pass", "cpu")


def test_a_dtype_that_the_device_lacks_is_unsupported(monkeypatch):
    def empty(*size, dtype, device):  # stands in for MPS
        raise TypeError("the MPS framework doesn't support float64")

    monkeypatch.setattr(torch, "empty", empty)
    assert "float64" in check_here("math", dtype="fp64").reason


def test_a_users_kernel_declines_by_raising():
    def declines(*args, **kwargs):
        raise NotImplementedError("no bf16")

    result = check_here(declines)
    assert (result.status, result.reason) == ("unsupported", "no bf16")


def test_a_short_signature_declines_what_it_lacks():
    def short(q, k, v):
        return correct(q, k, v)

    assert check_here(short).status == "pass"
    assert check_here(short, causal=True).reason == "has no parameter is_causal"


def test_a_forward_only_kernel_is_declined_for_gradients_but_still_judged():
    assert check_here(sample_kernels.forward_only, grads="qkv").status == "unsupported"
    assert check_here(lambda *tensors: sample_kernels.unscaled(*tensors).detach(), grads="qkv").status == "fail"
    claims_backward = supports(gradients=True)(lambda *tensors: correct(*tensors).detach())
    assert kinds(check_here(claims_backward, grads="q")) == {("type", "dq")}


@pytest.mark.parametrize(
    ("declared", "outside"),
    [
        ({"dtypes": [torch.float32, "fp16"]}, {"dtype": "bf16"}),
        ({"head_dims": [16]}, {"v_dim": 8}),
        ({"masks": ["bool"]}, {"causal": True}),
        ({"masks": ["causal", "bool"]}, {"mask": "holes", "mask_type": "additive"}),
        ({"gqa": False}, {"kv_heads": 1}),
        ({"dropout": False}, {"dropout": 0.5}),
        ({"mask_gradient": False}, {"mask": "holes", "mask_type": "additive", "grads": "m"}),
        ({"gradients": False}, {"grads": "v"}),
    ],
)
def test_calls_outside_a_declaration_are_unsupported(declared, outside):
    kernel = supports(**declared)(lambda *args, **kwargs: correct(*args, **kwargs))
    assert check_here(kernel).status == "pass"
    assert check_here(kernel, **outside).status == "unsupported"


def test_a_partial_keeps_what_its_kernel_declares():
    kernel = functools.partial(functools.partial(sample_kernels.bottom_right), scale=None)
    assert check_here(kernel, causal=True, q_len=5, kv_len=9).status == "pass"


@pytest.mark.parametrize("order", [1, -1])
def test_supports_and_packed_combine_in_either_order(order):
    def kernel(query, key, value, out, batch, sinks=None):
        pass

    for declare in [supports(dtypes=["fp16"], gradients=True), packed(replay="uniform")][::order]:
        declare(kernel)
    support = declared_support(kernel)
    assert (support.packed, support.replay, support.gradients) == (True, "uniform", False)
    assert (support.dtypes, support.features) == (("fp16",), ("sinks",))


@pytest.mark.parametrize(
    ("declare", "name", "given", "message"),
    [
        (supports, "dtypes", ["fp17"], "unknown dtype 'fp17'; choose from fp16"),
        (supports, "dtypes", "fp16", "dtypes must be a list"),
        (supports, "head_dims", 64, "head_dims must be a list"),
        (supports, "masks", ["sliding"], "unknown mask kind"),
        (supports, "precision", "fp4", "unknown precision"),
        (supports, "causal", True, "unknown causal alignment"),
        (supports, "empty_rows", None, "unknown empty_rows convention"),
        (supports, "gradients", "false", "gradients takes true or false"),
        (supports, "replay", "any", "replay takes true or false"),
        (supports, "dropout", None, "dropout takes true or false"),
        (supports, "unfused", None, "unfused takes true or false"),
        (supports, "flushes_fp16", None, "flushes_fp16 takes true or false"),
        (supports, "truncates_bf16", None, "truncates_bf16 takes true or false"),
        (packed, "replay", True, "unknown replay True; choose from any"),
        (packed, "nan_in_unused", None, "nan_in_unused takes true or false"),
        (packed, "backward", "yes", "backward takes true or false"),
    ],
)
def test_a_bad_declaration_is_refused_where_it_is_made(declare, name, given, message):
    with pytest.raises(TypeError if "list" in message else CaseError, match=message):
        declare(**{name: given})


def test_an_adapter_gets_by_name_what_a_guard_passes_by_position():
    def by_position(attention):
        return lambda q, k, v, is_causal=False: attention(q, k, v, None, 0.0, is_causal)

    assert check_here("multi-head", by_position, causal=True).status == "pass"


@pytest.mark.gpu
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_a_gpu_kernel_runs_when_forced_and_says_why_it_declines(backend):
    if reason := BUILT_IN[backend].why_unavailable(torch.device("cuda")):
        pytest.skip(reason)
    result = check_here(backend, device="cuda", dtype="fp16", q_len=128, head_dim=64, grads="qkv")
    assert (result.status, result.kernel) == ("pass", backend)
    declined = check_here(backend, device="cuda", dtype="fp64")
    assert declined.status == "unsupported"
    assert "dtype" in declined.reason
