"""Case ids: a case's axes as text that needs no quoting in a shell and that `pytest -k` accepts."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from sdpa_cases import requests
from sdpa_cases.errors import CaseError, require_choice
from sdpa_cases.problem import DTYPES, dtype_name
from sdpa_cases.rules import TENSORS

EXAMPLE = "bf16-b2-h4-lq33-lk65-d16-mask:padding-mshape:b11k-grad:qkv-v:bshd"

# Prefix, axis and type of each part, in the order written. Stored ids rely on all three.
_PARTS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "model:": ("model", str),
    "b": ("batch", int),
    "h": ("heads", int),
    "hkv": ("kv_heads", int),
    "lq": ("q_len", int),
    "lk": ("kv_len", int),
    "d": ("head_dim", int),
    "dv": ("v_dim", int),
    "rank": ("rank", int),
    "broadcast:": ("broadcast", str),
    "huge": ("huge", lambda _: True),
    "values:": ("values", str),
    "causal": ("causal", lambda _: True),
    "scale:": ("scale", float),
    "mask:": ("mask", str),
    "pattern:": ("pattern", str),
    "window": ("window", int),
    "mtype:": ("mask_type", str),
    "mshape:": ("mask_shape", str),
    "fill:": ("mask_fill", str),
    "andcausal": ("and_causal", lambda _: True),
    "mkeys": ("mask_keys", int),
    "softcap:": ("softcap", float),
    "left": ("left", int),
    "right": ("right", int),
    "past": ("past", int),
    "offset:": ("offset", str),
    "lengths:": ("lengths", str),
    "rotary:": ("rotary", str),
    "rdim": ("rotary_dim", int),
    "positions": ("position_ids", lambda _: True),
    "mergedheads": ("merged_heads", lambda _: True),
    "scores:": ("scores", str),
    "softmax:": ("softmax", str),
    "opset": ("opset", int),
    "prescaled": ("prescaled", lambda _: True),
    "requests:": ("requests", str),
    "prefix": ("prefix", int),
    "block": ("block", int),
    "shuffled": ("shuffled", lambda _: True),
    "fused": ("fused", lambda _: True),
    "flattened": ("flattened", lambda _: True),
    "pad": ("pad_tokens", int),
    "unused:": ("unused", str),
    "host": ("host_excess", int),
    "replays": ("replays", int),
    "dropout:": ("dropout", float),
    "invalid:": ("invalid", str),
    "grad:": ("grads", str),
    "autograd:": ("autograd", str),
    "qrep:": ("q_repeats", str),
    "krep:": ("k_repeats", str),
    "vrep:": ("v_repeats", str),
    "dorep:": ("grad_out_repeats", str),
    "qover:": ("q_overlap", str),
    "kover:": ("k_overlap", str),
    "vover:": ("v_overlap", str),
    "mover:": ("mask_overlap", str),
    "doover:": ("grad_out_overlap", str),
    "seed": ("seed", int),
    "data:": ("data", str),
    "q:": ("q_layout", str),
    "k:": ("k_layout", str),
    "v:": ("v_layout", str),
    "m:": ("mask_layout", str),
    "do:": ("grad_out_layout", str),
}
_ALWAYS_WRITTEN = ("b", "h", "lq", "lk", "d")
_FLAGS = "|".join(
    ("causal", "huge", "andcausal", "positions", "mergedheads", "prescaled", "shuffled", "fused", "flattened")
)


def format_id(axes: Mapping[str, Any], defaults: Mapping[str, Any]) -> str:
    implied = {**defaults, "kv_heads": axes["heads"], "v_dim": axes["head_dim"]}
    if axes["mask_type"] == "causal_bias":
        implied["mask_shape"] = axes["mask_shape"]
    for tensor in TENSORS:
        if axes[f"{tensor}_overlap"] == axes[f"{tensor}_layout"].partition("+")[0]:
            implied[f"{tensor}_overlap"] = axes[f"{tensor}_overlap"]
    parts = [axes["dtype"]]
    for prefix, (axis, convert) in _PARTS.items():
        if prefix in _ALWAYS_WRITTEN or axes[axis] != implied[axis]:
            text = str(axes[axis]).removesuffix(".0" if convert is float else "")
            parts.append(prefix if isinstance(defaults[axis], bool) else prefix + text)
    return "-".join(parts)


def parse_id(text: str) -> dict[str, Any]:
    # A dash after a colon or before a digit is a minus sign.
    dtype, *parts = re.split(r"(?<!:)-(?!\d)", text.strip())
    require_choice("dtype", dtype := dtype_name(dtype), DTYPES)
    axes: dict[str, Any] = {"dtype": dtype}
    for part in parts:
        axis, value = _parse_part(part)
        if axis in axes:
            raise CaseError(f"{axis} is given twice")
        axes[axis] = value
    if missing := [f"{prefix}N" for prefix in _ALWAYS_WRITTEN if _PARTS[prefix][0] not in axes]:
        raise CaseError(f"missing {', '.join(missing)}, as in {EXAMPLE}")
    requests.require_sizes(axes)
    return axes


@functools.lru_cache(maxsize=4096)
def _parse_part(part: str) -> tuple[str, Any]:
    match = re.fullmatch(rf"([a-z]+:)(.+)|(?!{_FLAGS})([a-z]+)([0-9]+)|({_FLAGS})()", part)
    prefix, text = (group for group in match.groups() if group is not None) if match else ("", "")
    if prefix not in _PARTS:
        choices = (f"{prefix}N" if convert is int else prefix for prefix, (_, convert) in _PARTS.items())
        raise CaseError(f"unknown part {part!r}; choose from {', '.join(choices)}")
    axis, convert = _PARTS[prefix]
    try:
        value = convert(text)
    except ValueError:
        raise CaseError(f"{axis} must be a number, not {text!r}") from None
    if value == 0 and axis in ("kv_heads", "v_dim"):
        raise CaseError(f"{axis} must be at least 1")
    return axis, value
