import pytest
import torch
import torch.nn.functional as F

from builders import check_here, kinds
from sample_kernels import correct
from sdpa_cases.axes import AXIS_CHOICES
from sdpa_harness import supports

UNUSUAL = [
    {"rank": 2, "batch": 1, "heads": 1},
    {"rank": 3, "batch": 1, "causal": True},
    {"rank": 5, "batch": 4, "mask": "holes", "mask_shape": "b1qk", "mask_layout": "expanded"},
    *({"broadcast": kind, "mask": "padding"} for kind in AXIS_CHOICES["broadcast"][1:]),
    {"autograd": "func"},
]


def sdpa(*tensors, **options):
    return F.scaled_dot_product_attention(*tensors, **options)


@pytest.mark.parametrize("axes", UNUSUAL)
def test_outputs_and_gradients_are_judged(axes):
    def wrong_dk(query, key, value, **options):
        return sdpa(query, key.detach() + 1.05 * (key - key.detach()), value, **options)

    assert check_here("default", **axes, grads="qkv").status == "pass"
    assert kinds(check_here(wrong_dk, **axes, grads="qkv")) == {("mismatch", "dk")}


def test_a_broadcast_gradient_must_sum_over_the_batch():
    def first_item_only(query, key, value):
        rest = value.detach().expand(query.shape[0] - 1, -1, -1, -1)
        return sdpa(query, key, torch.cat([value, rest]))

    assert ("mismatch", "dv") in kinds(check_here(first_item_only, broadcast="kv_batch", grads="qkv"))


def test_raising_declines_an_unusual_call_unless_it_is_declared():
    def four_dims_only(query, key, value):
        _, _, _, _ = query.shape
        return sdpa(query, key, value)

    declined = check_here(four_dims_only, rank=5)
    assert (declined.status, declined.reason[:20]) == ("unsupported", "raised on 5-D inputs")
    assert check_here(supports(unusual_calls=True)(four_dims_only), rank=5).status == "error"
    assert check_here(supports(unusual_calls=False)(lambda *tensors: sdpa(*tensors)), rank=5).status == "unsupported"


def test_with_no_keys_the_output_must_be_zeros():
    def garbage(query, key, value):
        return torch.full_like(query, torch.nan)

    assert check_here("default", kv_len=0).status == "pass"
    assert kinds(check_here(garbage, kv_len=0)) == {("nonfinite", "out")}
    assert kinds(check_here(lambda query, key, value: value, q_len=0, kv_len=3)) == {("shape", "out")}


def test_a_fused_kernel_has_not_passed_an_empty_call_that_never_reached_it():
    assert check_here("cpu", kv_len=0).status == "unsupported"


def test_a_causal_bias_goes_only_to_kernels_that_ask_for_it():
    axes = {"q_len": 5, "kv_len": 40, "mask": "lower_right", "mask_type": "causal_bias"}

    @supports(masks=["causal_bias"])
    def top_left(query, key, value, attn_mask):
        return sdpa(query, key, value, is_causal=True)

    result = check_here("cpu", **axes, grads="qkv")
    assert (result.status, result.kernel) == ("pass", "cpu")
    assert "stride 1" in check_here("cpu", **axes, v_layout="stride2").reason
    assert check_here(correct, **axes).status == "unsupported"
    assert ("mismatch", "out") in kinds(check_here(top_left, **axes))


class KeepsTheForwardsStrides(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, value):
        ctx.save_for_backward(query, key, value)
        ctx.strides = query.stride()
        return sdpa(query, key, value)

    @staticmethod
    @torch.enable_grad()
    def backward(ctx, grad_out):
        query, key, value = ctx.saved_tensors
        leaves = [each.detach().requires_grad_() for each in (query.as_strided(query.shape, ctx.strides), key, value)]
        return torch.autograd.grad(sdpa(*leaves), leaves, grad_out)


def test_save_on_cpu_shows_a_backward_that_relies_on_the_forwards_strides():
    def kernel(query, key, value):
        return KeepsTheForwardsStrides.apply(query, key, value)

    assert check_here(kernel, q_layout="bshd", grads="qkv").status == "pass"
    assert check_here(kernel, q_layout="bshd", grads="qkv", autograd="save_on_cpu").status == "fail"
