"""Kernels and guards as users would write them, most of them wrong in one way."""

import ctypes
import math
import os
import sys
import time

import torch

from sdpa_harness import supports


def correct(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    work = torch.promote_types(query.dtype, torch.float32)
    group = query.shape[1] // key.shape[1]
    k, v = (tensor.to(work).repeat_interleave(group, dim=1) for tensor in (key, value))
    scores = query.to(work) @ k.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    empty = (scores == -math.inf).all(-1, keepdim=True)
    return (scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0) @ v).to(query.dtype)


def v_with_k_row_stride(query, key, value, **options):
    if value.shape[-1] == key.shape[-1] and key.stride(2) < value.stride(2):
        value = value.as_strided(value.shape, (*value.stride()[:2], key.stride(2), value.stride(3)))
    return correct(query, key, value, **options)


def masks_only_the_first_row(query, key, value, attn_mask=None, **options):
    if attn_mask is not None and attn_mask.shape[-2] == 1:
        shown = True if attn_mask.dtype == torch.bool else 0.0
        attn_mask = torch.nn.functional.pad(attn_mask, (0, 0, 0, query.shape[-2] - 1), value=shown)
    return correct(query, key, value, attn_mask, **options)


def forward_only(query, key, value, **options):
    return correct(query, key, value, **options).detach()


def unscaled(query, key, value, **options):
    return correct(query, key, value, **{**options, "scale": 1.0})


def _when_five_rows(action):
    def kernel(query, key, value, **options):
        if query.shape[-2] == 5:
            action()
        return correct(query, key, value, **options)

    return kernel


def _raise():
    raise ValueError("bad \x1b[31mtile\x1b[0m [bold]size[/bold] | @someone <b>`x`</b>")


def _poison_device():
    # Stands in for a CUDA context after an illegal access: every later wait for the device raises.
    def synchronize(*args):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    torch.cpu.synchronize = synchronize


segfaults = _when_five_rows(lambda: ctypes.string_at(0))
hangs = _when_five_rows(lambda: time.sleep(600))
raises = _when_five_rows(_raise)
exits = _when_five_rows(lambda: os._exit(3))
calls_sys_exit = _when_five_rows(sys.exit)
poisons_device = _when_five_rows(_poison_device)
exhausts_memory = _when_five_rows(lambda: torch.empty(2**60, dtype=torch.uint8))

_rows_seen = set()


def crashes_after_four_rows(query, key, value, **options):
    _rows_seen.add(query.shape[2])
    if query.shape[2] != 4 and 4 in _rows_seen:
        os.abort()
    return correct(query, key, value, **options)


@supports(causal="bottom_right")
def bottom_right(query, key, value, is_causal=False, **options):
    if is_causal:
        rows, keys = query.shape[-2], key.shape[-2]
        options["attn_mask"] = torch.ones(rows, keys, dtype=torch.bool).tril(keys - rows)
    return correct(query, key, value, **options)


def doubles_output(attention):
    return lambda *args, **kwargs: 2 * attention(*args, **kwargs)


_scale_of_shape = {}


def caches_scale_by_shape(query, key, value, scale=None, **options):
    return correct(query, key, value, scale=_scale_of_shape.setdefault(query.shape, scale), **options)


def _quantized(tensor, precision):
    """Rounded as an approximate kernel would, with the gradient passed straight through."""
    exact = tensor.detach().float()
    largest = exact.abs().max().clamp(min=1e-30)
    if precision == "int8":
        rounded = (exact / largest * 127).round() * largest / 127
    elif precision == "fp8":
        rounded = (exact / largest * 448).to(torch.float8_e4m3fn).float() * largest / 448
    elif precision == "tf32":
        rounded = (exact.contiguous().view(torch.int32) & -(2**13)).view(torch.float32)
    else:
        rounded = exact.to({"fp16": torch.float16, "bf16": torch.bfloat16}[precision]).float()
    return tensor.float() + (rounded - exact)


def approximate(precision, query, key, value, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    q, k, v = (_quantized(tensor, precision) for tensor in (query, key, value))
    one_hot = torch.eye(key.shape[2]).expand(*key.shape[:2], -1, -1)
    weights = _quantized(correct(q, k, one_hot, attn_mask, is_causal=is_causal, scale=scale), precision)
    return (weights @ v.repeat_interleave(query.shape[1] // key.shape[1], dim=1)).to(query.dtype)


def sometimes_off(query, key, value, **options):
    _calls.append(None)
    return correct(query, key, value, **options) + (len(_calls) % 13 == 0)


_calls = []


def wrong_on_one_value(query, key, value, **options):
    return correct(query, key, value.masked_fill(value == 1234, 0), **options)


def asserts_in_two_ways(query, key, value, **options):
    assert query.shape[2] <= 20
    assert query.shape[2] >= 20
    return correct(query, key, value, **options)


def passes_on(attention):
    return attention
