"""Describes each guard (a workaround that wraps SDPA): which calls it alters, and which kernel it is for or avoids.

Reports import this module without torch. Production code imports it through `sdpa_harness.guards`, which needs only
torch, so `sdpa_cases` is imported only inside functions.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from sdpa_harness.origins import origin_of

if TYPE_CHECKING:
    from sdpa_cases import Case


class Kernel(NamedTuple):
    description: str
    family: str  # A family of platforms, such as rocm.
    name: str | None = None  # torch's name for it. None stands for all kernels of the family.
    backend: str | None = None  # This backend runs the kernel's source on any platform.


@dataclass(frozen=True)
class GuardSpec:
    name: str
    # Whether the guard alters a test case's call. If None, the guard is called on meta tensors to find out.
    alters: Callable[[Case], bool] | None = None
    sets_axes: Mapping[str, object] = field(default_factory=dict)  # The case parameters that change if `alters`.
    copies: Callable[[Case, str], bool] | None = None  # Whether it passes on a contiguous copy of "q", "k" or "v".
    avoids: str | None = None  # The guard only keeps torch from choosing this kernel.
    meant_for: Kernel | None = None  # The faulty kernel. A run that lacks it cannot show that the guard is unneeded.
    acts_everywhere: bool = True  # If False, `install` applies it only to calls that can reach `meant_for`.
    for_invalid_calls: bool = False  # It runs only on invalid calls. Other guards run only on valid ones.
    is_users_code: bool = False  # Nothing is known about what it does.


def _has_mask_tensor(case: Case) -> bool:
    problem = case.problem
    return problem.mask != "none" and problem.mask_type != "causal_bias" and 0 not in problem.shape("mask")


def _has_rows_to_rescue(case: Case) -> bool:
    from sdpa_cases.facts import has_hidden_rows

    return has_hidden_rows(case) and not case.problem.sinks  # With a sink, no row is empty.


def _is_misaligned(case: Case, tensor: str) -> bool:
    from sdpa_cases.facts import is_misaligned

    return is_misaligned(case, (tensor,))


def _is_not_contiguous(case: Case, tensor: str) -> bool:
    view = case.placements()[tensor]
    dims = zip(view.shape, view.strides, view.dense(view.shape).strides, strict=True)
    return any(size != 1 and stride != dense for size, stride, dense in dims)


# Each guard is implemented by the function of the same name (with `_` for `-`) in guards/built_in.py.
_ROWS = (
    GuardSpec(
        "contiguous-qkv",
        copies=_is_not_contiguous,
        meant_for=Kernel("ROCm's efficient kernel", "rocm", "efficient", backend="aotriton"),
        acts_everywhere=False,
    ),
    GuardSpec("expand-mask", meant_for=Kernel("Ascend's kernel", "npu"), acts_everywhere=False),
    GuardSpec("align-mask", alters=_has_mask_tensor, sets_axes={"mask_layout": "contiguous"}),
    GuardSpec("repeat-kv", alters=lambda case: case.problem.kv_heads != case.problem.heads),
    GuardSpec("align-qkv", copies=_is_misaligned, meant_for=Kernel("CUDA's kernels", "cuda")),
    GuardSpec(
        "keep-saved-strides",
        alters=lambda case: case.problem.autograd == "save_on_cpu",
        sets_axes={"autograd": "plain"},
        meant_for=Kernel("CUDA's efficient kernel", "cuda", "efficient"),
    ),
    GuardSpec(
        "cast-mask",
        alters=lambda case: _has_mask_tensor(case) and case.problem.mask_type == "fp32",
        sets_axes={"mask_type": "additive"},
    ),
    GuardSpec("rescue-rows", alters=_has_rows_to_rescue),
    GuardSpec("fold-scale", alters=lambda case: case.problem.scale not in (None, 1), sets_axes={"scale": 1.0}),
    GuardSpec("avoid-cpu", avoids="cpu"),
    GuardSpec("avoid-efficient", avoids="efficient"),
    GuardSpec("avoid-flash", avoids="flash"),
    GuardSpec("avoid-cudnn", avoids="cudnn"),
    GuardSpec("reject-invalid", alters=lambda case: True, for_invalid_calls=True),
)
BUILT_IN_SPECS = {spec.name: spec for spec in _ROWS}


@functools.cache
def specs_of(guard: str) -> tuple[GuardSpec, ...]:
    """Returns a spec for each part of a guard's name, such as `cast-mask+my_module:my_guard`."""
    return tuple(
        BUILT_IN_SPECS.get(name) or GuardSpec(name, is_users_code=origin_of(name).is_users_code)
        for name in guard.split("+")
    )


def only_avoids_kernels(guard: str) -> bool:
    return all(spec.avoids for spec in specs_of(guard))


@functools.lru_cache(maxsize=256)  # It is called with the same arguments for every known issue.
def case_after_guard(case: Case, guard: str | None) -> Case:
    """Returns the call that the kernel gets from the guard. Known issues are matched against that call."""
    from sdpa_cases.case import changed

    for spec in specs_of(guard) if guard else ():
        axes: dict[str, object] = {}
        if spec.sets_axes and spec.alters and spec.alters(case):
            axes.update(spec.sets_axes)
        if spec.copies and case.problem.is_dense:
            axes.update({f"{tensor}_layout": "contiguous" for tensor in "qkv" if spec.copies(case, tensor)})
        if axes:
            case = changed(case, after=None, **axes) or case
    return case
