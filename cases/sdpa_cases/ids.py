"""Formats and parses case ids, which need no quoting in a shell and which `pytest -k` accepts."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from sdpa_cases.axes import AXES, DEFAULTS, TENSORS
from sdpa_cases.errors import CaseError
from sdpa_cases.kinds import requests

EXAMPLE = "bf16-b2-h4-lq33-lk65-d16-mask:padding-mshape:b11k-grad:qkv-v:bshd"

_ALWAYS_WRITTEN = ("dtype", "batch", "heads", "q_len", "kv_len", "head_dim")
_AXIS_OF_PREFIX = {row.prefix: name for name, row in AXES.items() if row.prefix}
_FLAGS = "|".join(row.prefix for row in AXES.values() if row.type is bool)


def format_id(axes: Mapping[str, Any]) -> str:
    implied = {**DEFAULTS, "kv_heads": axes["heads"], "v_dim": axes["head_dim"]}
    if axes["mask_type"] == "causal_bias":
        implied["mask_shape"] = axes["mask_shape"]
    for tensor in TENSORS:
        if axes[f"{tensor}_overlap"] == axes[f"{tensor}_layout"].partition("+")[0]:
            implied[f"{tensor}_overlap"] = axes[f"{tensor}_overlap"]
    return "-".join(
        row.prefix + ("" if row.type is bool else str(axes[name]).removesuffix(".0" if row.type is float else ""))
        for name, row in AXES.items()
        if axes[name] != implied[name] or name in _ALWAYS_WRITTEN
    )


def parse_id(text: str) -> dict[str, Any]:
    # A dash after a colon or before a digit is a minus sign.
    dtype, *parts = re.split(r"(?<!:)-(?!\d)", text.strip())
    axes = {"dtype": AXES["dtype"].checked("dtype", dtype)}
    for part in parts:
        axis, value = _parse_part(part)
        if axis in axes:
            raise CaseError(f"{axis} is given twice")
        axes[axis] = value
    if missing := [f"{AXES[axis].prefix}N" for axis in _ALWAYS_WRITTEN if axis not in axes]:
        raise CaseError(f"missing {', '.join(missing)}, as in {EXAMPLE}")
    requests.require_sizes(axes)
    return axes


@functools.lru_cache(maxsize=4096)
def _parse_part(part: str) -> tuple[str, Any]:
    match = re.fullmatch(rf"([a-z]+:)(.+)|(?!{_FLAGS})([a-z]+)([0-9]+)|({_FLAGS})()", part)
    prefix, text = (group for group in match.groups() if group is not None) if match else ("", "")
    if prefix not in _AXIS_OF_PREFIX:
        choices = (row.prefix + "N" * (row.type is int) for row in AXES.values() if row.prefix)
        raise CaseError(f"unknown part {part!r}; choose from {', '.join(choices)}")
    axis = _AXIS_OF_PREFIX[prefix]
    try:
        value = AXES[axis].type is bool or AXES[axis].type(text)
    except ValueError:
        raise CaseError(f"{axis} must be a number, not {text!r}") from None
    if value == 0 and axis in ("kv_heads", "v_dim"):
        raise CaseError(f"{axis} must be at least 1")
    return axis, value
