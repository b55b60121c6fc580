"""Makes random choices that are the same on every Python version.

Draws cases from the whole space, for fuzzing. Each depends on its seed and number alone.
"""

import contextlib
import math
import random
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from sdpa_cases.axes import TENSORS
from sdpa_cases.case import Case, axis_choices
from sdpa_cases.errors import CaseError
from sdpa_cases.kinds.dense import DenseProblem
from sdpa_cases.problem import Shape
from sdpa_cases.variation import applicable, changed

Choice = TypeVar("Choice")


class Dice:
    """A seeded generator that uses only random(), the one method whose stream Python promises to keep."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed).random

    def chance(self, probability: float) -> bool:
        return self._random() < probability

    def pick(self, choices: Sequence[Choice]) -> Choice:
        return choices[int(self._random() * len(choices))]

    def length(self, longest_power: int) -> int:
        """Returns a length up to 2^longest_power + 1, roughly log-uniform, and often at a tile's edge."""
        edge: int = 2 ** self.pick(range(1, longest_power + 1))
        return edge + self.pick((-1, 0, 1)) if self.chance(0.4) else self.pick(range(edge // 2, edge + 1))


MAX_WORK = 2**25  # This caps the multiplications of one matmul, which keeps a check within a second on a CPU.
_TILES = (8, 16, 32, 64, 128, 256, 512)
_HEAD_DIMS = (  # The common ones are listed more than once.
    *(1, 2, 3, 4, 8, 8, 12, 16, 16, 20, 24, 32, 32, 40, 48),
    *(64, 64, 64, 72, 80, 96, 128, 128, 136, 192, 256, 264),
)
# Each takes away something that fused kernels commonly decline.
_TAMERS: tuple[dict[str, Any], ...] = (
    {"rank": 4, "broadcast": "none"},
    {"dropout": 0.0},
    {"grads": "qkv"},
    *({f"{tensor}_layout": "bshd"} for tensor in "qkv"),
    {"mask_layout": "contiguous"},
    {"dtype": "bf16"},
    {"head_dim": 64, "v_dim": 64},
    {"mask": "none"},
    {"heads": 2, "kv_heads": 2},
    {"causal": False},
)


def wild_case(seed: int, number: int) -> Case:
    dice = Dice(seed * 2**32 + number)
    while True:
        with contextlib.suppress(CaseError):  # If the axes do not go together, it draws again.
            case = _with_layouts(dice, applicable({**_sizes(dice), **_flags(dice), **_equal_features(dice)}))
            if math.prod(case.problem.score_shape) * max(case.problem.head_dim, case.problem.v_dim, 16) <= MAX_WORK:
                return _with_earlier_call(dice, case) if dice.chance(0.03) else case


def tamer_cases(case: Case) -> Iterator[Case]:
    """Yields variants of a case that a backend declined: each simplification alone, and then cumulatively."""
    start = zlib.crc32(case.id.encode()) % len(_TAMERS)
    tamers = [{"v_dim": case.problem.head_dim}, *_TAMERS[start:], *_TAMERS[:start]]
    tamers = [tamer for tamer in tamers if case.problem.grads or "grads" not in tamer]
    seen = {case}
    for cumulative in (False, True):
        base = case
        for tamer in tamers:
            tamed = changed(base, **tamer) or base
            base = tamed if cumulative else base
            if tamed not in seen:
                seen.add(tamed)
                yield tamed


def _length(dice: Dice, longest_power: int) -> int:
    if dice.chance(0.004):
        return 0
    if dice.chance(0.35):  # The length is a few tiles, exactly or with a ragged end.
        tile = dice.pick([tile for tile in _TILES if tile < 2**longest_power])
        return tile * dice.pick((1, 1, 2, 3, 5)) + dice.pick((-1, 0, 1, tile // 2))
    return dice.length(longest_power)


def _sizes(dice: Dice) -> dict[str, Any]:
    rank = dice.pick((2, 3, 3, 5)) if dice.chance(0.06) else 4
    kv_heads, head_dim = dice.pick((1, 1, 2, 2, 3, 4)) if rank > 2 else 1, dice.pick(_HEAD_DIMS)
    q_len = _length(dice, dice.pick((4, 7, 7, 9)))
    return {
        "rank": rank,
        "batch": dice.pick((1, 1, 2, 2, 3, 5)) * (not dice.chance(0.003)) if rank > 3 else 1,
        "kv_heads": kv_heads,
        "heads": kv_heads * (dice.pick((1, 1, 1, 1, 2, 3, 4, 7)) if rank > 2 else 1),
        "q_len": q_len,
        "kv_len": q_len if dice.chance(0.25) else _length(dice, dice.pick((5, 8, 8, 10, 12))),
        "head_dim": head_dim,
        "v_dim": dice.pick(_HEAD_DIMS) if dice.chance(0.12) else head_dim,
    }


def _flags(dice: Dice) -> dict[str, Any]:
    def rarely(axis: str, probability: float) -> str:
        return dice.pick(axis_choices(axis)[1:]) if dice.chance(probability) else axis_choices(axis)[0]

    mask, mask_type = rarely("mask", 0.55), dice.pick(("bool", "bool", "additive", "additive", "fp32"))
    grads = dice.pick(("", "", "", "qkv", "qkv", "qkv", "q", "k", "v", "kv"))
    grads += "m" if mask != "none" and mask_type != "bool" and dice.chance(0.2) else ""
    letters = "bhqk"[dice.pick((0, 0, 0, 0, 0, 0, 0, 1, 2, 2, 2, 3)) :]
    return {
        "dtype": dice.pick(("fp16", "fp16", "bf16", "bf16", "fp32", "fp32", "fp64")),
        "values": rarely("values", 0.5),
        "seed": dice.pick(range(10**4)),
        "scale": dice.pick((1, 0.3, 0.125, 0.02, 1e-5, 4, 0, -0.2)) if dice.chance(0.25) else None,
        "causal": mask == "none" and dice.chance(0.5),
        "mask": mask,
        "window": dice.pick((0, 1, 5, 16, 63, 64)),
        "mask_type": "causal_bias" if mask in ("lower", "lower_right") and dice.chance(0.15) else mask_type,
        "mask_shape": "".join("1" if dice.chance(0.1 if letter == "k" else 0.35) else letter for letter in letters),
        "mask_fill": rarely("mask_fill", 0.6),
        "dropout": dice.pick((0.1, 0.25, 0.5)) if dice.chance(0.04) else 0.0,
        "broadcast": rarely("broadcast", 0.05),
        "invalid": rarely("invalid", 0.01),
        "grads": grads,
        "autograd": rarely("autograd", 0.12),
    }


def _equal_features(dice: Dice) -> dict[str, Any]:
    """Now and then, makes all terms of a long dot product equal, so that their rounding errors add up."""
    if not dice.chance(0.04):
        return {}
    tensors, size = dice.pick((("q", "k"), ("v", "grad_out"), ("q", "k", "v", "grad_out"))), dice.pick((128, 256, 512))
    repeats = {f"{tensor}_repeats": dice.pick(("d", "d", "ld", "bhld")) for tensor in tensors}
    return {"head_dim": size, "v_dim": size, **repeats}


def _with_layouts(dice: Dice, axes: dict[str, Any]) -> Case:
    problem, shared = DenseProblem(**axes), dice.pick(("bshd", "packed_qkv")) if dice.chance(0.15) else None
    for tensor in problem.tensors:
        if (tensor, problem.mask_type) == ("mask", "causal_bias"):
            continue
        if shared and tensor in "qkv":
            layout = shared
        elif dice.chance(0.25):
            layout = _any_strides(dice, problem.shape(tensor))
        else:
            layout = dice.pick(axis_choices(f"{tensor}_layout")) if dice.chance(0.45) else "contiguous"
        if layout == "expanded" and tensor != "mask":
            axes[f"{tensor}_repeats"] = dice.pick(("b", "h", "l", "bh", "d", "bhld"))
        axes[f"{tensor}_layout"] = layout + (f"+{dice.pick((1, 2, 4, 8, 24, 64))}" if dice.chance(0.08) else "")
    return Case.of(**axes)


def _any_strides(dice: Dice, shape: Shape) -> str:
    """Returns random strides: the dims in any order, with gaps, and now and then a stride of 0 or an overlap."""
    outer, order = list(range(len(shape) - 1)), [len(shape) - 1]
    while outer:
        order.append(outer.pop(dice.pick(range(len(outer)))))
    if dice.chance(0.15):
        order.append(order.pop(0))
    strides, reach = [0] * len(shape), 1 if dice.chance(0.9) else dice.pick((2, 3))
    for dim in order:
        strides[dim] = dice.pick((0, 1, reach // 2)) if dice.chance(0.04) else reach
        reach = reach * max(1, shape[dim]) + dice.pick((0, 0, 0, 0, 1, 8, 8, 16, 64))
    return "x".join(map(str, strides))


def _with_earlier_call(dice: Dice, case: Case) -> Case:
    plain = {f"{tensor}_layout": "contiguous" for tensor in TENSORS}
    other: Any = dice.pick(
        (plain, {"scale": 0.7}, {"dtype": "fp16"}, {"seed": case.problem.seed + 1}, {"mask": "none"})
    )
    return case if case.problem.invalid != "none" else replace(case, after=changed(case, **other))
