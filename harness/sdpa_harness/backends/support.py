"""Lets a user's kernel declare which calls it takes and which conventions it follows."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from sdpa_cases.axes import DTYPES, dtype_name
from sdpa_cases.errors import as_flag, require_choice
from sdpa_cases.problem import Problem
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.precision import FORMATS

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

_ATTRIBUTE = "_sdpa_harness_support"
_MASK_KINDS = ("causal", "bool", "additive", "causal_bias")
_LARGEST_VALUE = {"overflow": 2**10, "negative_overflow": 2**10, "wide": 2**22, "constant": 2**18}


@dataclass(frozen=True)
class Support:
    """What a kernel declares that it takes. None stands for "not declared"."""

    dtypes: tuple[str, ...] | None = None
    head_dims: tuple[int, ...] | None = None
    masks: tuple[str, ...] | None = None
    gqa: bool = True
    gradients: bool | None = None
    mask_gradient: bool = True
    dropout: bool = True
    invalid_calls: bool = False
    unusual_calls: bool | None = None
    replay: bool = False
    conventions: Conventions = field(default_factory=Conventions)
    features: tuple[str, ...] = ()

    def objection(self, problem: Problem) -> str | None:
        """Returns what the problem needs that the declaration leaves out, or None."""
        mask = "causal" if problem.causal else "additive" if problem.mask_type == "fp32" else problem.mask_type
        if self.dtypes is not None and problem.dtype not in self.dtypes:
            return f"dtype {problem.dtype}"
        for size in (problem.head_dim, problem.v_dim):
            if self.head_dims is not None and size not in self.head_dims:
                return f"head dim {size}"
        if self.masks is not None and (problem.causal or problem.mask != "none") and mask not in self.masks:
            return f"{mask} masks"
        if mask == "causal_bias" and self.masks is None:  # A causal bias looks like a tensor, but holds no data.
            return "causal_bias masks"
        if self.conventions.unfused and problem.dtype == "fp16" and problem.values in _LARGEST_VALUE:
            return "scores beyond the range of fp16"
        if self.unusual_calls is False and problem.unusual_form and problem.unusual_form not in self.features:
            return problem.unusual_form
        if not self.gqa and problem.kv_heads != problem.heads:
            return "GQA"
        if self.gradients is False and problem.grads:
            return "gradients"
        if not self.mask_gradient and "m" in problem.grads:
            return "the mask's gradient"
        if not self.dropout and problem.dropout:
            return "dropout"
        if not self.invalid_calls and problem.invalid != "none":
            return "invalid calls"
        if (working := self.conventions.precision) and FORMATS[working].largest < _LARGEST_VALUE.get(problem.values, 0):
            return f"values beyond the range of {working}"
        return None


def supports(
    *,
    dtypes: Collection[object] | None = None,
    head_dims: Collection[int] | None = None,
    masks: Collection[str] | None = None,
    gqa: bool = True,
    gradients: bool | None = None,
    mask_gradient: bool = True,
    dropout: bool = True,
    invalid_calls: bool = False,
    unusual_calls: bool | None = None,
    replay: bool = False,
    precision: str | None = None,
    causal: Literal["top_left", "bottom_right"] = "top_left",
    empty_rows: Literal["zeros", "mean", "undefined"] = "zeros",
) -> Callable[[Kernel], Kernel]:
    """Declare what a kernel takes and which conventions it follows. Other calls are `unsupported`.

    Args:
        dtypes: torch dtypes, or the names fp16, bf16, fp32 and fp64.
        head_dims: sizes that the last dim of Q, K and V may have.
        masks: any of "causal", "bool", "additive" and "causal_bias". The last is passed only if it is named.
        gqa: whether K and V may have fewer heads than Q.
        gradients: whether it has a backward. If declared True, an output without a gradient fails.
        mask_gradient: whether its backward includes an additive mask.
        dropout: whether it takes `dropout_p`.
        invalid_calls: True asks for the cases that are invalid calls, on which it must raise.
        unusual_calls: whether it takes inputs that are not 4-D, are empty or broadcast, a 1-D mask, and torch.func.
            Unless declared, any exception declines them.
        replay: whether a CUDA or HIP graph can capture it, and replay it on changed values.
        precision: the format in which an approximate kernel multiplies: tf32, fp16, bf16, fp8, fp8_e5m2 or int8.
        causal: the corner of the score matrix through which the diagonal of `is_causal` runs.
        empty_rows: what a query that sees no key gets: zeros, the mean of V, or anything.
    """
    for name, given in (("dtypes", dtypes), ("head_dims", head_dims), ("masks", masks)):
        if given is not None and (isinstance(given, str) or not isinstance(given, Collection)):
            raise TypeError(f"{name} must be a list, such as [{given!r}]")
    for mask in masks or ():
        require_choice("mask kind", mask, _MASK_KINDS)
    support = Support(
        dtypes=None if dtypes is None else tuple(map(_dtype_name, dtypes)),
        head_dims=None if head_dims is None else tuple(head_dims),
        masks=None if masks is None else tuple(masks),
        gqa=gqa,
        gradients=gradients,
        mask_gradient=mask_gradient,
        dropout=dropout,
        invalid_calls=invalid_calls,
        unusual_calls=unusual_calls,
        replay=replay,
        conventions=Conventions(causal=causal, empty_rows=empty_rows, precision=dtype_name(precision)),
    )
    for name in ("gqa", "gradients", "mask_gradient", "dropout", "invalid_calls", "unusual_calls", "replay"):
        if getattr(support, name) is not None:
            as_flag(name, getattr(support, name))

    def declare(kernel: Kernel) -> Kernel:
        setattr(kernel, _ATTRIBUTE, support)
        return kernel

    return declare


def declared_support(kernel: Callable[..., Any]) -> Support:
    support: Support = declaration(kernel, _ATTRIBUTE) or Support()
    return support


def declaration(kernel: object, attribute: str) -> Any:
    """Returns the kernel's attribute, or None. A partial that lacks it inherits it from the function inside."""
    inner = declaration(kernel.func, attribute) if isinstance(kernel, functools.partial) else None
    return getattr(kernel, attribute, inner)


def _dtype_name(dtype: object) -> str:
    name = str(dtype_name(dtype))
    require_choice("dtype", name, DTYPES)
    return name
