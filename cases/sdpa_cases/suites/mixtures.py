"""Cases that vary every axis at once, for faults that need several conditions which no sweep puts together."""

import contextlib
from collections.abc import Iterator

from sdpa_cases.case import Case
from sdpa_cases.dice import Dice
from sdpa_cases.errors import CaseError
from sdpa_cases.suites.families import MODEL_LAYOUTS, Axes

_HEADS = ((1, 1), (2, 2), (3, 3), (4, 1), (4, 2), (6, 2), (7, 1), (12, 2), (16, 1))
_LENGTHS = (1, 7, 16, 33, 62, 65, 97, 127, 128, 129, 192, 193, 255, 257, 300, 361, 513, 640)
_MAX_WORK = 150_000  # scores


def mixtures(count: int) -> Iterator[Case]:
    dice, cases = Dice(0), set[Case]()
    while len(cases) < count:
        axes = {**_sizes(dice), **_flags(dice), **dice.pick(MODEL_LAYOUTS)}
        if axes["grads"]:
            axes["grad_out_layout"] = dice.pick(("contiguous", "bshd"))
        with contextlib.suppress(CaseError):  # axes that do not go together
            case = Case.of(**axes)
            cases.add(case)
            yield case


def _sizes(dice: Dice) -> Axes:
    heads, kv_heads = dice.pick(_HEADS)
    batch, kv_len = dice.pick((1, 1, 2, 2, 3, 5, 9, 17)), dice.pick(_LENGTHS)
    if batch * heads * kv_len > _MAX_WORK / 16:
        heads = kv_heads = 1
    head_dim = dice.pick((8, 16, 32, 40, 64, 64, 80, 96, 128, 128, 192, 256))
    return {
        "batch": batch,
        "heads": heads,
        "kv_heads": kv_heads,
        "q_len": dice.pick(
            [length for length in _LENGTHS if batch * heads * length * max(kv_len, head_dim) <= _MAX_WORK] or [1]
        ),
        "kv_len": kv_len,
        "head_dim": head_dim,
        "v_dim": dice.pick((32, 64, 128)) if dice.chance(0.15) else head_dim,
    }


def _flags(dice: Dice) -> Axes:
    axes: Axes = {
        "dtype": dice.pick(("fp16", "fp16", "bf16", "bf16", "fp32")),
        "values": dice.pick(("large", "negative", "overflow", "offset", "pick")) if dice.chance(0.3) else "normal",
        "scale": dice.pick((0.05, 0.25)) if dice.chance(0.2) else None,
        "grads": "qkv" if dice.chance(0.8) else "",
    }
    if dice.chance(0.6):
        return {**axes, "causal": dice.chance(0.5)}
    axes["mask"] = dice.pick(("holes", "dead_rows", "padding", "left_padding", "lower"))
    axes["mask_shape"] = dice.pick(("bhqk", "b1qk", "b11k", "1hqk", "qk"))
    axes["mask_type"] = dice.pick(("bool", "bool", "additive", "additive", "fp32"))
    if axes["mask_type"] != "bool" and axes["grads"] and dice.chance(0.4):
        axes["grads"] = "qkvm"
    return axes
