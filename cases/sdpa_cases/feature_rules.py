"""Which features, requests and replays make a problem."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING

from sdpa_cases import requests
from sdpa_cases.errors import CaseError, TooLarge

if TYPE_CHECKING:
    from sdpa_cases.problem import Problem

MAX_PADDING = 4096
MAX_CACHE_ELEMENTS = 2**27
PACKING = ("prefix", "block", "shuffled", "fused", "flattened", "pad_tokens", "unused", "host_excess")
_LEAST = {
    **dict.fromkeys(("left", "right"), -1),
    **dict.fromkeys(("past", "mask_keys", "rotary_dim", "opset", "prefix", "block", "pad_tokens", "host_excess"), 0),
}


def check_features(problem: Problem) -> None:
    features = problem.features
    if not features:
        return
    for name, least in _LEAST.items():
        if type(value := getattr(problem, name)) is not int or not least <= value < 2**31:
            raise CaseError(f"{name} must be a whole number from {least} to 2^31, not {value!r}")
    unusual = problem.peculiarity not in (None, "a 1-D mask") or problem.autograd == "func"
    if unusual or problem.huge or problem.dropout or problem.invalid != "none" or problem.mask_type == "causal_bias":
        raise CaseError(f"{next(iter(features))} goes with no huge, unusual or invalid call, dropout or causal bias")
    rotated = problem.rotary_dim or problem.head_dim
    needs = {
        "softcap": ("a finite number above 0", 0 < problem.softcap < math.inf),
        "past": ("more keys than that", problem.past < problem.kv_len),
        "offset": (
            "end or a whole number, and no past",
            re.fullmatch("end|-?[1-9][0-9]{0,8}", problem.offset) and not problem.past,
        ),
        "and_causal": ("a mask", problem.mask != "none"),
        "mask_keys": (
            "a mask with more keys than that",
            problem.mask != "none" and problem.mask_keys < problem.shape("mask")[-1],
        ),
        "rotary": (
            "an even number of features, up to head_dim, and no grads",
            rotated % 2 == 0 and rotated <= problem.head_dim and not problem.grads,
        ),
        **dict.fromkeys(("rotary_dim", "position_ids"), ("rotary", problem.rotary != "none")),
        "scores": (
            "the mask fill -inf, and at most 2^24 scores",
            problem.mask_fill == "-inf" and math.prod(problem.score_shape) <= 2**24,
        ),
        **dict.fromkeys(PACKING, ("requests", problem.requests)),
        "shuffled": ("a block size", problem.block),
        "flattened": ("causal requests", problem.requests and problem.causal),
        "opset": ("a number from 23 on", problem.opset >= 23),
    }
    for name in features:
        if name in needs and not needs[name][1]:
            raise CaseError(f"{name} needs {needs[name][0]}")
    if problem.requests:
        _requests(problem)


def _requests(problem: Problem) -> None:
    every = [each for step in requests.parse(problem.requests) for each in step]
    padding = max(problem.block, problem.pad_tokens, problem.host_excess)
    needs = {
        "no feature but softcap and left": problem.features.keys() <= {"requests", "softcap", "left", *PACKING},
        "no mask, grads or captured data": problem.mask == "none" and not (problem.grads or problem.data),
        "no repeats or overlap": not any(problem.repeats(name) or problem.overlap(name) for name in "qkv"),
        "causal for a window": problem.causal or problem.left < 0,
        "no more queries than keys if causal": not problem.causal or all(each.queries <= each.keys for each in every),
        f"block, pad_tokens and host_excess of at most {MAX_PADDING:,}": padding <= MAX_PADDING,
    }
    if unmet := next((need for need, met in needs.items() if not met), None):
        raise CaseError(f"requests need {unmet}")
    rows = problem.batch * (problem.q_len if problem.flattened else 1) + problem.pad_tokens
    keys = problem.kv_len + problem.host_excess + 2 * problem.block
    if rows * keys * problem.kv_heads * max(problem.head_dim, problem.v_dim) > MAX_CACHE_ELEMENTS:
        raise TooLarge(f"the keys of all rows, as if each were the longest, may hold {MAX_CACHE_ELEMENTS:,} elements")


def check_replays(problem: Problem) -> None:
    if problem.replays == 0:
        return
    if type(problem.replays) is not int or not 2 <= problem.replays <= requests.MAX_STEPS:
        raise CaseError(f"replays must be a whole number from 2 to {requests.MAX_STEPS}, not {problem.replays!r}")
    special = problem.features or problem.peculiarity or problem.huge or problem.dropout or problem.data
    if special or (problem.invalid, problem.autograd) != ("none", "plain"):
        raise CaseError("replays need a plain SDPA call, without dropout or captured data")
