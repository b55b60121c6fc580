"""Each kernel here is right on one call in plain PyTorch, and wrong only by what it keeps or by torch's mode."""

import functools
import importlib
import platform

import pytest
import torch

from builders import check_here, kinds
from sample_kernels import correct
from sdpa_cases import Case
from sdpa_harness import packed
from sdpa_harness.selftest.paged import Paged
from sdpa_harness.selftest.planted import declared
from sdpa_harness.selftest.variants import VARIANTS

MASKED = {"mask": "holes", "grads": "qkv"}
KEPT = {}


@pytest.fixture(autouse=True)
def nothing_kept():
    KEPT.clear()


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, edit, tensor):
        ctx.edit, ctx.calls = edit, 0
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx, gradient):
        ctx.calls += 1
        return None, ctx.edit(gradient, ctx.calls)


def editing_dv(edit):
    return lambda query, key, value, **options: correct(query, key, _Backward.apply(edit, value), **options)


def in_a_workspace(gradient, calls):
    return KEPT.setdefault("dv", torch.empty_like(gradient)).copy_(gradient)


def cached(tensor, key):
    kept = KEPT.setdefault(key(tensor), (tensor, tensor.detach().clone()))[1]
    return kept if tensor.dtype == torch.bool or not tensor.isnan().any() else tensor


def caches_the_mask(query, key, value, attn_mask, by=id):
    return correct(query, key, value, cached(attn_mask, by))


def caches_the_keys(query, key, value, by=id):
    return correct(query, cached(key, by), value)


def by_version_if_any(tensor):
    return id(tensor), tensor.is_inference() or tensor._version


def keeps_its_maximum(query, key, value):
    scores = query @ key.mT / 4
    KEPT["peak"] = peak = KEPT.get("peak", torch.zeros(())).fmax(scores.amax(-1, keepdim=True))
    weights = (scores - peak).exp()
    return weights @ value / weights.sum(-1, keepdim=True)


def keeps_its_scale(query, key, value, scale=0.25):
    KEPT["scale"] = scale
    query = _Backward.apply(lambda gradient, calls: gradient * KEPT["scale"] / scale, query)
    return correct(query, key, value, scale=scale)


def wrong_if(is_wrong):
    return lambda *tensors, **options: correct(*tensors, **options) + is_wrong(tensors[0])


def under_autocast(query):
    return torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize(
    ("kernel", "axes", "finding"),
    [
        (editing_dv(in_a_workspace), MASKED, ("output_overwritten", "dv")),
        (editing_dv(lambda gradient, calls: gradient * calls), MASKED, ("second_backward", "dv")),
        (caches_the_mask, MASKED, ("left_over", "out")),
        (caches_the_mask, {"mask": "padding", "mask_type": "additive", "mask_shape": "b11k"}, ("left_over", "out")),
        (functools.partial(caches_the_mask, by=torch.Tensor.data_ptr), MASKED, ("left_over", "out")),
        (caches_the_keys, {"q_len": 1, "kv_len": 600}, ("left_over", "out")),
        (functools.partial(caches_the_keys, by=by_version_if_any), {}, ("inference_mode", "out")),
        (keeps_its_scale, {"scale": 0.5, "grads": "qkv"}, ("shared_state", "dq")),
        (keeps_its_maximum, {}, ("left_over", "out")),
        (wrong_if(under_autocast), {}, ("autocast", "out")),
        (wrong_if(under_autocast), {"dtype": "fp16", **MASKED}, ("autocast", "out")),
        (lambda *tensors: correct(*tensors).squeeze(0 if under_autocast(0) else ()), {"batch": 1}, ("autocast", "out")),
        (wrong_if(lambda query: torch.is_inference_mode_enabled()), MASKED, ("inference_mode", "out")),
        (wrong_if(torch.is_inference), {}, ("inference_mode", "out")),
    ],
)
def test_a_fault_of_state_is_found(kernel, axes, finding):
    assert kinds(check_here(importable(kernel), **axes)) == {finding}


def importable(kernel):
    """Keeps the kernel on this module's KEPT, which a copy of it would not share."""
    KEPT["kernel"] = kernel
    return lambda *tensors, **options: importlib.import_module(__name__).KEPT["kernel"](*tensors, **options)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_scratch_that_is_kept_and_never_written_holds_garbage():
    def kernel(*tensors):
        if "scratch" not in KEPT:
            KEPT["scratch"] = torch.empty(2**24)  # The system gives so large a block as zeros.
        return correct(*tensors) + KEPT["scratch"][-9999]

    assert ("mismatch", "out") in kinds(check_here(importable(kernel)))


class _PagedWrongInInferenceMode(Paged):
    def __call__(self, query, key, value, out, batch):
        super().__call__(query, key, value, out, batch)
        out += torch.is_inference_mode_enabled()


def test_a_packed_kernel_is_called_in_inference_mode_too():
    result = check_here(packed()(_PagedWrongInInferenceMode()), requests="1x20", block=16)
    assert kinds(result) == {("inference_mode", "out")}


@pytest.mark.parametrize("stale", ["key", "kv_lens", "block_table"])
def test_a_packed_kernel_that_caches_by_identity_is_found(stale):
    kept = {}

    @packed()
    def kernel(query, key, value, out, batch):
        given = {"key": key, **vars(batch)}
        given[stale] = kept.setdefault(id(given[stale]), (given[stale], given[stale].clone()))[1]
        key, batch = given.pop("key"), type(batch)(**given)
        Paged().prepare(batch)
        Paged()(query, key, value, out, batch)

    assert kinds(check_here(kernel, requests="1x20.1x30", block=16)) == {("left_over", "out")}


def raises_if(refuses):
    def kernel(*tensors, **options):
        assert not refuses(tensors[0])
        return correct(*tensors, **options)

    return kernel


def by_version(tensor):
    return id(tensor), tensor._version


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(
    "kernel",
    [
        correct,  # Autocast makes its products coarse.
        raises_if(under_autocast),
        editing_dv(lambda gradient, calls: gradient if calls == 1 else 1 / 0),
        functools.partial(caches_the_mask, by=by_version),  # It raises in inference mode.
    ],
)
def test_a_kernel_that_is_right_or_refuses_passes(kernel, dtype):
    assert check_here(importable(kernel), dtype=dtype, scale=None, **MASKED).status == "pass"


def test_under_autocast_a_gradient_of_0_may_hold_other_rounding():
    case = Case.from_id("fp16-b5-h1-lq40-lk23-d72-grad:qkv-seed951-v:1856x72x0x1")  # All rows of V are equal.
    assert check_here(declared(VARIANTS["flushes-fp16"]), **case.axes()).status == "pass"
