"""Describes which calls a kernel takes, and how a call that it does not take could be changed.

Extends a kernel's support with limits on its shapes, to which suites are fitted like any other.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sdpa_cases.axes import DEFAULTS
from sdpa_cases.operands.features import KEYWORDS
from sdpa_cases.problem import Problem
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.precision import FORMATS

_LARGEST_VALUE = {"overflow": 2**10, "negative_overflow": 2**10, "wide": 2**22, "constant": 2**18}
_NEAREST_DTYPES = {
    "fp16": ("bf16", "fp32", "fp64"),
    "bf16": ("fp16", "fp32", "fp64"),
    "fp32": ("fp16", "bf16", "fp64"),
    "fp64": ("fp32", "bf16", "fp16"),
}


class Objection(NamedTuple):
    what: str  # The problem needs this, and the kernel lacks it.
    ways_around: Sequence[Mapping[str, Any]] = ()  # Each of these changes of axes removes the need. The least is first.


@dataclass(frozen=True)
class Support:
    """What a kernel declares that it takes. None stands for "not declared"."""

    dtypes: tuple[str, ...] | None = None
    head_dims: tuple[int, ...] | None = None
    masks: tuple[str, ...] | None = None
    gqa: bool = True
    gradients: bool | None = None
    mask_gradient: bool = True
    sink_gradient: bool = True
    dropout: bool = True
    scale: bool = True
    invalid_calls: bool = False
    unusual_calls: bool | None = None
    replay: bool = False
    conventions: Conventions = field(default_factory=Conventions)
    features: tuple[str, ...] = ()

    def objection(self, problem: Problem) -> str | None:
        """Returns what the problem needs that the declaration leaves out, or None."""
        return next((each.what for each in self.objections(problem)), None)

    def objections(self, problem: Problem) -> Iterator[Objection]:
        mask = "causal" if problem.causal else "additive" if problem.mask_type == "fp32" else problem.mask_type
        if self.dtypes is not None and problem.dtype not in self.dtypes:
            yield Objection(f"dtype {problem.dtype}", _other_dtypes(problem, self.dtypes))
        for size in (problem.head_dim, problem.v_dim):
            if self.head_dims is not None and size not in self.head_dims:
                yield Objection(f"head dim {size}", _other_head_dims(problem, self.head_dims))
        if self.masks is not None and (problem.causal or problem.mask != "none") and mask not in self.masks:
            yield Objection(f"{mask} masks", () if mask == "causal_bias" else _other_masks(problem, self.masks))
        if mask == "causal_bias" and self.masks is None:  # A causal bias looks like a tensor, but holds no data.
            yield Objection("causal_bias masks")
        if self.conventions.unfused and problem.dtype == "fp16" and problem.values in _LARGEST_VALUE:
            yield Objection("scores beyond the range of fp16", [{"values": "large"}])
        if self.unusual_calls is False and problem.unusual_form and problem.unusual_form not in self.features:
            yield Objection(problem.unusual_form)
        if not self.gqa and problem.kv_heads != problem.heads:
            yield Objection("GQA", [{"kv_heads": problem.heads}])
        if self.gradients is False and problem.grads:
            yield Objection("gradients", [{"grads": ""}])
        if not self.mask_gradient and "m" in problem.grads:
            yield Objection("the mask's gradient", [{"grads": problem.grads.replace("m", "")}])
        if not self.sink_gradient and "s" in problem.grads:
            yield Objection("the sinks' gradient", [{"grads": problem.grads.replace("s", "")}])
        if not self.dropout and problem.dropout:
            yield Objection("dropout", [{"dropout": 0.0}])
        if not self.scale and problem.scale is not None:
            yield Objection("a scale", [{"scale": None}])
        if not self.invalid_calls and problem.invalid != "none":
            yield Objection("invalid calls")
        if (working := self.conventions.precision) and FORMATS[working].largest < _LARGEST_VALUE.get(problem.values, 0):
            yield Objection(f"values beyond the range of {working}", [{"values": "large"}])
        for name in problem.features:
            if name not in self.features:
                yield Objection(name, [{name: DEFAULTS[name]}] if name in KEYWORDS else ())


def _other_dtypes(problem: Problem, declared: Collection[str]) -> list[dict[str, Any]]:
    nearest = [{"dtype": dtype} for dtype in _NEAREST_DTYPES[problem.dtype] if dtype in declared]
    smaller = ({"mask_fill": "-1e4"}, {"values": "large"}, {"mask_fill": "-1e4", "values": "large"})  # These fit fp16.
    return [dtype | change for change in ({}, *smaller) for dtype in nearest]


def _other_head_dims(problem: Problem, declared: Collection[int]) -> list[dict[str, Any]]:
    """V stays narrower, wider or equal if it can, since that chooses a kernel's path."""
    if not problem.head_dim:
        return []

    def distance(pair: tuple[int, ...]) -> tuple[bool, float, float]:
        turns = (pair[0] > pair[1], pair[0] < pair[1]) != (sizes[0] > sizes[1], sizes[0] < sizes[1])
        return turns, abs(math.log(pair[0] / sizes[0])), abs(math.log(pair[1] / sizes[1]))

    sizes, usable = (problem.head_dim, problem.v_dim), [size for size in declared if size > 0]
    near = {each for size in sizes for each in heapq.nsmallest(3, usable, key=lambda each: abs(math.log(each / size)))}
    pairs = sorted(itertools.product(sorted(near), repeat=2), key=distance)
    return [{"head_dim": head_dim, "v_dim": v_dim} for head_dim, v_dim in pairs]


def _other_masks(problem: Problem, declared: Collection[str]) -> list[dict[str, Any]]:
    pattern = {"causal": False, "mask": "lower", "mask_shape": "qk"} if problem.causal else {}
    tensors = [pattern | {"mask_type": kind} for kind in ("bool", "additive") if kind in declared]
    is_like_causal = "causal" in declared and "lower" in problem.mask
    return [*tensors, {"mask": "none", "causal": is_like_causal}, {"causal": False, "left": -1}]


Limit = Callable[[Problem], Iterator[Objection]]


@dataclass(frozen=True)
class LimitedSupport(Support):
    limits: tuple[Limit, ...] = ()

    def objections(self, problem: Problem) -> Iterator[Objection]:
        yield from super().objections(problem)
        for limit in self.limits:
            yield from limit(problem)


def one_head_dim(problem: Problem) -> Iterator[Objection]:
    if problem.v_dim != problem.head_dim:
        yield Objection("a V of another head dim", [{"v_dim": problem.head_dim}])
