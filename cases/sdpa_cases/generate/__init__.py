"""Generates random test cases, for `fuzz` and `selftest --random`.

The submodules build covering arrays (few cases that hold every pair of parameter values), and order suites by coverage.
"""

import contextlib
import itertools
import math
import random
import zlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from sdpa_cases.axes import TENSORS
from sdpa_cases.case import Case, applicable_axes, axis_choices, changed
from sdpa_cases.errors import CaseError
from sdpa_cases.features import KEYWORDS
from sdpa_cases.problem import Problem, Shape

Choice = TypeVar("Choice")

_MAX_WORK = 2**25  # This keeps a check within a second on a CPU.
_MAX_ORDINARY_WORK = 2**23  # The self-test gives each case to many slow kernels.
_TILES = (8, 16, 32, 64, 128, 256, 512)
_HEAD_DIMS = (  # Here and below, the common values are listed more than once.
    *(1, 2, 3, 4, 8, 8, 12, 16, 16, 20, 24, 32, 32, 40, 48),
    *(64, 64, 64, 72, 80, 96, 128, 128, 136, 192, 256, 264),
)


class Rng(random.Random):
    """Draws only through random(), the one method whose stream is the same in all Python versions."""

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def pick(self, choices: Sequence[Choice]) -> Choice:
        return choices[int(self.random() * len(choices))]


def random_case(seed: int, number: int) -> Case:
    """Returns a case from the whole space of SDPA calls. It depends on the seed and the number alone."""
    rng = Rng(seed * 2**32 + number)
    while True:
        with contextlib.suppress(CaseError):  # If the axes do not go together, the loop draws again.
            axes = {**_random_sizes(rng), **_random_options(rng), **_equal_terms(rng)}
            case = _with_layouts(rng, applicable_axes(axes))
            if _work(case) <= _MAX_WORK:
                return _with_earlier_call(rng, case) if rng.chance(0.03) else case


def random_cases(count: int, seed: int) -> list[Case]:
    """Returns the first cases of this seed that are small and ordinary calls, as the self-test's kernels need."""
    drawn = (random_case(seed, number) for number in itertools.count())
    return list(itertools.islice(filter(_is_ordinary, drawn), count))


def _is_ordinary(case: Case) -> bool:
    problem = case.problem
    if problem.unusual_form or problem.invalid != "none" or problem.mask_type == "causal_bias" or case.after:
        return False
    # With constant values, any finite output is within the budget (the error that rounding can explain).
    return problem.values != "constant" and _work(case) <= _MAX_ORDINARY_WORK


def _work(case: Case) -> int:
    """Returns roughly the number of multiplications in one matmul."""
    return math.prod(case.problem.score_shape) * max(case.problem.head_dim, case.problem.v_dim, 16)


def with_random_features(case: Case, available: Collection[str] = tuple(KEYWORDS)) -> Case | None:
    """Returns the case with some of the available features, chosen with its id as seed, or None if none applies."""
    rng = Rng(zlib.crc32(case.id.encode()))
    sides = (0, 1, 5, 31, 64, 200)
    drawn = {"left": rng.pick(sides), "right": rng.pick(sides), "softcap": rng.pick((0.5, 2, 30))}
    drawn |= dict.fromkeys(("alibi", "sinks", "lse"), True)
    chosen: dict[str, Any] = {name: value for name, value in drawn.items() if rng.chance(0.45) and name in available}
    if "sinks" in chosen and case.problem.grads and rng.chance(0.7):
        chosen["grads"] = case.problem.grads + "s"
    return changed(case, **chosen) if chosen else None


def _random_length(rng: Rng, longest_power: int) -> int:
    """Returns a length of up to about 2^longest_power, roughly log-uniform, and often at a tile's edge."""
    if rng.chance(0.004):
        return 0
    if rng.chance(0.35):  # The length is a few tiles, exactly or with a ragged end.
        tile = rng.pick([tile for tile in _TILES if tile < 2**longest_power])
        return tile * rng.pick((1, 1, 2, 3, 5)) + rng.pick((-1, 0, 1, tile // 2))
    edge: int = 2 ** rng.pick(range(1, longest_power + 1))
    return edge + rng.pick((-1, 0, 1)) if rng.chance(0.4) else rng.pick(range(edge // 2, edge + 1))


def _random_sizes(rng: Rng) -> dict[str, Any]:
    rank = rng.pick((2, 3, 3, 5)) if rng.chance(0.06) else 4
    kv_heads = rng.pick((1, 1, 2, 2, 3, 4)) if rank > 2 else 1
    head_dim = rng.pick(_HEAD_DIMS)
    q_len = _random_length(rng, rng.pick((4, 7, 7, 9)))
    batch = rng.pick((1, 1, 2, 2, 3, 5)) if rank > 3 else 1
    return {
        "rank": rank,
        "batch": 0 if rank > 3 and rng.chance(0.003) else batch,
        "kv_heads": kv_heads,
        "heads": kv_heads * (rng.pick((1, 1, 1, 1, 2, 3, 4, 7)) if rank > 2 else 1),
        "q_len": q_len,
        "kv_len": q_len if rng.chance(0.25) else _random_length(rng, rng.pick((5, 8, 8, 10, 12))),
        "head_dim": head_dim,
        "v_dim": rng.pick(_HEAD_DIMS) if rng.chance(0.12) else head_dim,
    }


def _random_options(rng: Rng) -> dict[str, Any]:
    def other_than_default(axis: str, probability: float) -> str:
        default, *others = axis_choices(axis)
        return rng.pick(others) if rng.chance(probability) else default

    mask = other_than_default("mask", 0.55)
    mask_type = rng.pick(("bool", "bool", "additive", "additive", "fp32"))
    grads = rng.pick(("", "", "", "qkv", "qkv", "qkv", "q", "k", "v", "kv"))
    if mask != "none" and mask_type != "bool" and rng.chance(0.2):
        grads += "m"
    mask_dims = "bhqk"[rng.pick((0, 0, 0, 0, 0, 0, 0, 1, 2, 2, 2, 3)) :]
    return {
        "dtype": rng.pick(("fp16", "fp16", "bf16", "bf16", "fp32", "fp32", "fp64")),
        "values": other_than_default("values", 0.5),
        "seed": rng.pick(range(10**4)),
        "scale": rng.pick((1, 0.3, 0.125, 0.02, 1e-5, 4, 0, -0.2)) if rng.chance(0.25) else None,
        "causal": mask == "none" and rng.chance(0.5),
        "mask": mask,
        "window": rng.pick((0, 1, 5, 16, 63, 64)),
        "mask_type": "causal_bias" if mask in ("lower", "lower_right") and rng.chance(0.15) else mask_type,
        "mask_shape": "".join("1" if rng.chance(0.1 if dim == "k" else 0.35) else dim for dim in mask_dims),
        "mask_fill": other_than_default("mask_fill", 0.6),
        "dropout": rng.pick((0.1, 0.25, 0.5)) if rng.chance(0.04) else 0.0,
        "broadcast": other_than_default("broadcast", 0.05),
        "invalid": other_than_default("invalid", 0.01),
        "grads": grads,
        "autograd": other_than_default("autograd", 0.12),
    }


def _equal_terms(rng: Rng) -> dict[str, Any]:
    """Now and then, makes all terms of a long dot product equal, so that their rounding errors add up."""
    if not rng.chance(0.04):
        return {}
    tensors, size = rng.pick((("q", "k"), ("v", "grad_out"), ("q", "k", "v", "grad_out"))), rng.pick((128, 256, 512))
    repeats = {f"{tensor}_repeats": rng.pick(("d", "d", "ld", "bhld")) for tensor in tensors}
    return {"head_dim": size, "v_dim": size, **repeats}


def _with_layouts(rng: Rng, axes: dict[str, Any]) -> Case:
    problem = Problem(**axes)
    shared = rng.pick(("bshd", "packed_qkv")) if rng.chance(0.15) else None
    for tensor in problem.tensors:
        if (tensor, problem.mask_type) == ("mask", "causal_bias"):
            continue
        if shared and tensor in "qkv":
            layout = shared
        elif rng.chance(0.25):
            layout = _random_strides(rng, problem.shape(tensor))
        else:
            layout = rng.pick(axis_choices(f"{tensor}_layout")) if rng.chance(0.45) else "contiguous"
        if layout == "expanded" and tensor != "mask":
            axes[f"{tensor}_repeats"] = rng.pick(("b", "h", "l", "bh", "d", "bhld"))
        axes[f"{tensor}_layout"] = layout + (f"+{rng.pick((1, 2, 4, 8, 24, 64))}" if rng.chance(0.08) else "")
    return Case.of(**axes)


def _random_strides(rng: Rng, shape: Shape) -> str:
    """Returns random strides: the dims in any order, with gaps, and now and then a stride of 0 or an overlap."""
    outer, order = list(range(len(shape) - 1)), [len(shape) - 1]
    while outer:
        order.append(outer.pop(rng.pick(range(len(outer)))))
    if rng.chance(0.15):
        order.append(order.pop(0))
    strides, span = [0] * len(shape), 1 if rng.chance(0.9) else rng.pick((2, 3))
    for dim in order:
        strides[dim] = rng.pick((0, 1, span // 2)) if rng.chance(0.04) else span
        span = span * max(1, shape[dim]) + rng.pick((0, 0, 0, 0, 1, 8, 8, 16, 64))
    return "x".join(map(str, strides))


def _with_earlier_call(rng: Rng, case: Case) -> Case:
    plain = {f"{tensor}_layout": "contiguous" for tensor in TENSORS}
    other: Any = rng.pick((plain, {"scale": 0.7}, {"dtype": "fp16"}, {"seed": case.problem.seed + 1}, {"mask": "none"}))
    return case if case.problem.invalid != "none" else replace(case, after=changed(case, **other))
