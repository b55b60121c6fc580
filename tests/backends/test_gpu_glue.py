"""Runs the backends that need a GPU with mock kernels, behind the real glue of diffusers and transformers."""

import re
import sys
from types import SimpleNamespace

import pytest
import torch

import mock_kernels
from builders import check_here, make_environment, setup_of
from library_runs import SHIPPED
from mock_kernels import CK_FAULTS, CUDA_FAULTS, SMALL_GPU_FAULTS, Kernels
from sdpa_cases import Case
from sdpa_harness.backends.fitting import nearest
from sdpa_harness.backends.loading import load_backend
from sdpa_harness.checks.check import Check
from sdpa_harness.checks.pipeline import run_check
from sdpa_harness.libraries import diffusers, transformers
from sdpa_harness.results.known_issues import mark_known
from sdpa_harness.targets import Target

pytestmark = pytest.mark.slow

SMALL = "bf16-b2-h2-lq9-lk21-d16"
SQUARE = "bf16-b2-h2-lq21-lk21-d16"
GQA = "bf16-b2-h4-hkv2-lq9-lk24-d16"
PADDING = "mask:padding-mshape:b11k"
FA2, FA3, FA4 = (f"transformers-flash_attention_{version}" for version in (2, 3, 4))

# The glue has these faults, whatever the kernel.
GLUE_ISSUES = {
    "diffusers-gpu-entries-ignore-dropout": ("diffusers-sage", f"{SQUARE}-dropout:0.5"),
    "diffusers-xla-ignores-scale": ("diffusers-_native_xla", f"{SMALL}-scale:0.5"),
    "diffusers-varlen-takes-the-first-keys": ("diffusers-flash_varlen", f"{SMALL}-mask:left_padding-mshape:b11k"),
    "diffusers-xformers-adds-bool-masks": ("diffusers-xformers", f"bf16-b2-h2-lq9-lk24-d16-{PADDING}"),
    "diffusers-xformers-gqa-with-mask-raises": ("diffusers-xformers", f"{GQA}-mask:holes-mtype:additive"),
    "transformers-flash-ignores-sinks": (FA2, f"{SMALL}-sinks"),
    "transformers-flash-ignores-dropout": (FA4, f"{SQUARE}-dropout:0.5"),
    "transformers-flash-crops-a-wider-v": (FA3, f"{SMALL}-dv32"),
}
# The kernels have these, on this platform.
KERNEL_ISSUES = {
    "flash-attn-cuda-masks-before-scaling": ("diffusers-flash", f"{SMALL}-scale:-0.5", "cuda-sm90"),
    "flash-attn-cuda-causal-alibi-shifts-lse": ("flash-attn", f"{SMALL}-causal-alibi-lse", "cuda-sm90"),
    "flash-attn-cuda-left-window-hides-later-keys": ("flash-attn", "bf16-b1-h1-lq16-lk4-d16-left1", "cuda-sm90"),
    "flash-attn-cuda-varlen-expects-one-token-each": (
        *("flash-attn-varlen", "bf16-b2-h2-hkv1-lq1-lk9-d16-causal-requests:1x9.1x4-pad2", "cuda-sm90"),
    ),
    "flash-attn-cuda-skips-wide-dropout-backward": (
        *("flash-attn", "bf16-b1-h1-lq16-lk16-d256-dropout:0.5-grad:qkv", "cuda-sm89"),
    ),
    "flash-attn-ck-ignores-softcap": (FA2, f"{SMALL}-softcap:1", "rocm-gfx942"),
    "flash-entries-mask-before-scaling": ("diffusers-_flash_3", f"{SMALL}-scale:0", "cuda-sm90"),
    "sage-masks-before-scaling": (
        *("diffusers-_sage_qk_int8_pv_fp16_cuda", f"{SQUARE}-causal-scale:-0.25", "cuda-sm90"),
    ),
}
FAULTS = {"cuda-sm90": CUDA_FAULTS, "cuda-sm89": CUDA_FAULTS + SMALL_GPU_FAULTS, "rocm-gfx942": CK_FAULTS}


@pytest.fixture
def kernels(monkeypatch):
    pytest.importorskip("diffusers", minversion="0.43")
    pytest.importorskip("transformers", minversion="5.27")
    mock_kernels.behind_the_registries(monkeypatch, mocks := Kernels())
    yield mocks
    load_backend.cache_clear()


def check(backend, case, platform="cuda-sm90", guard=None):
    case = Case.from_id(case) if isinstance(case, str) else case
    result = run_check(setup_of(Check(case, Target(backend), guard and Target(guard))))
    versions = {name: sys.modules[name].__version__ for name in ("diffusers", "transformers")} | {"flash_attn": "2.8.3"}
    environment = make_environment(platform=platform, details=versions)
    mark_known(result, [issue for issue in SHIPPED.values() if issue.applies_in(environment)])
    return result


def is_reproduced(issue_id):
    """The reproduction runs on a CPU here, with whichever mocks are in place."""
    try:
        exec(SHIPPED[issue_id].reproduction.replace('"cuda"', '"cpu"'), {})
    except AssertionError:
        return True
    return False


def test_every_gpu_entry_passes_with_a_right_kernel_and_fails_with_a_wrong_one(kernels):
    names = [*diffusers.REGISTRY.names(), *transformers.REGISTRY.names()]
    names = [name for name in names if re.search("flash|sage|aiter|xformers|xla", name)]
    names = [name for name in names if not re.search("native_flash|blackwell|paged", name)]
    # Few keys keep the outputs large, so that even fp8's budget shows the wrong gain.
    trained = Case.from_id("bf16-b2-h2-lq4-lk4-d16-causal-grad:qkv")
    cases = {name: nearest(load_backend(Target(name)), trained) for name in names}
    assert len(cases) >= 23
    assert {name: check(name, case).status for name, case in cases.items()} == dict.fromkeys(names, "pass")
    kernels.gain = 2.0
    wrong = {name: check(name, case) for name, case in cases.items()}
    assert {name: (each.status, each.known) for name, each in wrong.items()} == dict.fromkeys(names, ("fail", None))


@pytest.mark.parametrize(
    ("backend", "case_id"),
    [
        (FA2, f"{SMALL}-causal-left4"),
        (FA2, f"{SMALL}-left3-right3"),
        (FA2, f"{SMALL}-{PADDING}"),
        (FA3, f"{SQUARE}-mask:left_padding-mshape:b11k-andcausal"),
        (FA3, f"{SMALL}-dv8"),
        (FA4, f"{SMALL}-sinks"),
        ("diffusers-flash", f"{GQA}-causal-dropout:0.5"),
        ("diffusers-flash_varlen", f"{SMALL}-{PADDING}"),
        ("diffusers-flash_varlen_hub", f"{SMALL}-mask:left_padding-mshape:b11k"),
        ("diffusers-xformers", "bf16-b2-h2-lq9-lk24-d16-mask:holes-mtype:additive"),
        ("diffusers-xformers", GQA),
    ],
)
def test_what_the_glue_passes_on_rightly_passes(kernels, backend, case_id):
    result = check(backend, case_id)
    assert result.status == "pass", result


@pytest.mark.parametrize(
    ("backend", "case_id", "reason"),
    [
        ("diffusers-_flash_3", "bf16-b1-h1-lq4-lk4-d20", "should be a multiple of 8"),
        ("diffusers-_flash_3", f"{SMALL}-grad:qkv", "gradients"),
        ("diffusers-flash_varlen", f"{SMALL}-mask:padding-mtype:additive-mshape:b11k", "must be of type bool"),
        ("diffusers-sage", "bf16-b1-h1-lq4-lk4-d64-q:stride2", "Last dim of qkv"),
        ("diffusers-sage_varlen", f"{SMALL}-values:wide", "beyond the range of fp16"),
        ("diffusers-aiter_fa2_hub", f"{SMALL}-k:stride2", "contiguous last dimension"),
        ("diffusers-aiter_sage_hub", "bf16-b1-h1-lq4-lk8-d128", "Lq != Lk"),
        (FA2, f"{SQUARE}-{PADDING}", "only a bool mask of padding tokens"),
        (FA2, f"{SMALL}-mask:holes", "only a bool mask of padding tokens"),
        (FA4, "bf16-b1-h1-lq4-lk4-d20", "is not supported on SM90"),
    ],
)
def test_a_refusal_is_unsupported(kernels, backend, case_id, reason):
    result = check(backend, case_id)
    assert (result.status, reason in (result.reason or "")) == ("unsupported", True), result


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("Unsupported compute capability. Supported: 9.x, 10.x, 11.x, 12.x", "unsupported"),
        ("CUDA error: operation not supported", "error"),
        ("this operator only supports tensors on one device", "error"),
        ("cu_seqlens_q must be int32", "error"),
    ],
)
@pytest.mark.parametrize("part", ["forward", "backward"])
def test_only_a_quoted_refusal_is_unsupported(kernels, monkeypatch, part, message, status):
    def raises(*_):
        raise ValueError(message)

    def attend(*args, right=kernels.attend, **options):
        out, lse = right(*args, **options) if part == "backward" else raises()
        if out.requires_grad:
            out.register_hook(raises)
        return out, lse

    monkeypatch.setattr(kernels, "attend", attend)
    assert {check(backend, f"{SMALL}-grad:q").status for backend in ("diffusers-flash_4_hub", FA4)} == {status}


@pytest.mark.parametrize("backend", ["diffusers-native", "transformers-sdpa"])
def test_a_kernel_that_torch_chose_may_not_refuse(kernels, monkeypatch, backend):
    def chosen(*args, **options):
        raise RuntimeError("FlashAttention forward only supports head dimension at most 256")

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", chosen)
    assert check(backend, SMALL).status == "error"


@pytest.mark.parametrize("issue_id", GLUE_ISSUES)
def test_a_fault_of_the_glue_shows_exactly_when_its_reproduction_fails(kernels, issue_id):
    result = check(*GLUE_ISSUES[issue_id])
    assert (result.known or result.status) == (issue_id if is_reproduced(issue_id) else "pass"), result


def test_a_fault_that_a_guard_brings_about_is_known_under_that_guard_alone(kernels):
    issue, case = "diffusers-xformers-adds-aligned-bool-masks", "bf16-b1-h2-lq9-lk24-d16-mask:holes-mshape:1k"
    assert check("diffusers-xformers", case).status == "pass"
    guarded = check("diffusers-xformers", case, guard="align-mask")
    assert (guarded.known or guarded.status) == (issue if is_reproduced(issue) else "pass")
    kernels.gain = 2.0
    wrong = check("diffusers-xformers", case)
    assert (wrong.status, wrong.known) == ("fail", None)


@pytest.mark.parametrize("issue_id", KERNEL_ISSUES)
def test_a_fault_of_a_kernel_is_known_on_its_platform_alone(kernels, monkeypatch, issue_id):
    package = SimpleNamespace(flash_attn_func=kernels.fa2, flash_attn_varlen_func=kernels.fa2_varlen)
    monkeypatch.setitem(sys.modules, "flash_attn", package)
    backend, case_id, platform = KERNEL_ISSUES[issue_id]
    assert (check(backend, case_id, platform).status, is_reproduced(issue_id)) == ("pass", False)
    kernels.faults = FAULTS[platform]
    assert (check(backend, case_id, platform).known, is_reproduced(issue_id)) == (issue_id, True)
    assert not check(backend, case_id, "cuda-sm80" if platform != "cuda-sm90" else "rocm-gfx942").known


def test_transformers_flash_is_unavailable_if_its_package_cannot_be_imported(kernels, monkeypatch):
    from sdpa_harness.libraries.transformers.transformers_attention import why_unusable

    def no_kernels(*args, **options):
        raise ModuleNotFoundError("No module named 'flash_attn_2_cuda'")

    monkeypatch.setattr("transformers.utils.is_flash_attn_2_available", lambda: True)
    with monkeypatch.context() as broken:
        broken.setattr("transformers.modeling_flash_attention_utils._lazy_imports", no_kernels)
        assert "flash_attn_2_cuda" in why_unusable("flash_attention_2", torch.device("cuda"))
    assert why_unusable("flash_attention_2", torch.device("cuda")) is None


def test_onnxruntimes_thrown_refusal_is_declined_in_its_own_words():
    pytest.importorskip("onnx")
    from sdpa_harness.libraries.onnx.onnx_attention import _plain_errors

    place = "[ONNXRuntimeError] : 1 : FAIL : attention.cc:160 Status Attention<T>::ComputeInternal(Context*) const"
    refusal = "[with T = float] softcap is not supported yet in Attention op (CUDA)."
    with pytest.raises(NotImplementedError, match=f"^{re.escape(refusal)}$"), _plain_errors():
        raise RuntimeError(f"{place} {refusal}\n")
    with pytest.raises(RuntimeError, match="CUDA failure 801") as raised, _plain_errors():
        raise RuntimeError(f"{place} CUDA failure 801: operation not supported")
    assert raised.type is RuntimeError


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("RESOURCE_EXHAUSTED: Shared memory size limit exceeded: requested 131072, available: 101376", "unsupported"),
        ("INTERNAL: Failed to launch CUDA kernel", "error"),
    ],
)
def test_pallas_declines_blocks_that_the_gpu_cannot_hold(monkeypatch, message, status):
    jax = pytest.importorskip("jax", minversion="0.10")

    def compiled(*_):
        raise jax.errors.JaxRuntimeError(message)

    monkeypatch.setattr("sdpa_harness.libraries.jax.jax_attention._jitted", compiled)
    assert check_here("pallas", q_len=16, kv_len=16).status == status


@pytest.mark.gpu
def test_on_a_gpu_varlen_raises_exactly_when_its_reproduction_fails():
    issue = SHIPPED["varlen-expects-one-token-each"]
    result = check_here("varlen", device="cuda", dtype="fp16", heads=2, kv_heads=1, requests="1x9.0x4")
    if result.status == "unsupported":
        pytest.skip(result.reason)
    mark_known(result, [issue])
    try:
        exec(issue.reproduction, {})
    except AssertionError:
        assert result.known == issue.id
    else:
        assert result.status == "pass"
