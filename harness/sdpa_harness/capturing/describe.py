"""Describes a real SDPA call as a test case: its sizes and options, its mask's pattern, and each tensor's layout.

A case's parameters are its axes. Its `Problem` holds those that are not layouts.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sdpa_cases import Case, CaseError
from sdpa_cases.axes import AXIS_CHOICES, DTYPES
from sdpa_cases.captured import pack_pattern
from sdpa_cases.errors import TooLarge
from sdpa_cases.layouts import Placement, layout_names, place
from sdpa_cases.problem import MAX_TENSOR_ELEMENTS, Problem
from sdpa_cases.tensors import without_expanded_dims
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.capturing.saved_tensors import autograd_axis
from sdpa_harness.guards.built_in import HIDDEN_BELOW

_DTYPE_NAMES = {getattr(torch, long): short for short, long in DTYPES.items()}
_FAR_OFFSET = 2**24  # A view that starts further into its storage keeps only its alignment.
_ALIGNMENT = 2**12  # That alignment is kept modulo this many elements.
_cached = functools.lru_cache(maxsize=256)  # A model's layers repeat a few calls.
_Items = tuple[tuple[str, Any], ...]  # A cached function gets a dict as its items, which can be hashed.


@dataclass(frozen=True)
class Described:
    """A real call as a case, with the tensors that the case's id leaves out."""

    case: Case
    values: dict[str, Tensor]  # These are the call's tensors, in the problem's shapes.
    out_shape: tuple[int, ...]  # This is the shape that the call itself must give.
    pattern: bytes | None = None  # These bits tell which keys the mask leaves visible.
    note: str | None = None  # This says how the case differs from the call.
    autograd: str = "plain"  # The case gets this axis only once it has a backward.

    def copied(self, device: torch.device | None = None) -> "Described":
        """Returns the call with tensors of its own, which neither change with the program's nor keep those alive."""
        copies = {
            name: without_expanded_dims(view).to(device or view.device, copy=True).expand(view.shape)
            for name, view in self.values.items()
        }
        return replace(self, values=copies)

    def with_backward(self, needs_grad: Sequence[str], grad_out: Tensor) -> "Described":
        view = _as_4d(grad_out.detach())
        case = _with_gradients(self.case, tuple(needs_grad), _placement(view), self.autograd)
        return replace(self, case=case, values={**self.values, "grad_out": view})


def describe(call: Call) -> Described:
    """Returns a call on plain tensors as a case. Raises CaseError, with the reason, if no case can stand for it."""
    ranks = {call.q.dim(), call.k.dim(), call.v.dim()}
    if min(ranks) < 2:
        raise CaseError("Q, K or V has fewer than two dims")
    if call.q.dtype not in _DTYPE_NAMES or not call.q.dtype == call.k.dtype == call.v.dtype:
        raise CaseError(f"its dtypes are {call.q.dtype}, {call.k.dtype} and {call.v.dtype}")
    if "mask" not in call.needs_grad:
        call = call.mapped(Tensor.detach)
    if "mask" in call.tensors and call.options.get("is_causal"):
        call = call.with_causal_mask()
    if max(ranks) <= 4:
        with contextlib.suppress(_UnsupportedBroadcast):
            found = _describe(call, max(ranks))
            return found if len(ranks) == 1 else replace(found, note=f"recorded with Q, K and V all {max(ranks)}-D")
    return _describe_as_one_batch(call)


class _UnsupportedBroadcast(CaseError):
    """The tensors broadcast in a way that no case does."""


def _describe_as_one_batch(call: Call) -> Described:
    """Expands the tensors to their common leading dims, and flattens those into the batch."""
    own_dims = 3 if call.options.get("enable_gqa") else 2
    try:
        leading = torch.broadcast_shapes(*(each.shape[:-own_dims] for each in call.tensors.values()))
    except RuntimeError:
        raise CaseError("its tensors do not broadcast") from None
    full = {name: each.expand(*leading, *each.shape[-own_dims:]) for name, each in call.tensors.items()}
    if "mask" in full and call.tensors["mask"].dim() <= 2:
        del full["mask"]
    described = _describe(call.with_tensors(**{name: _as_4d(each) for name, each in full.items()}), 4)
    out_shape = (*full["q"].shape[:-1], call.v.shape[-1])
    return replace(described, out_shape=out_shape, note="recorded with its leading dims as one batch")


def _describe(call: Call, rank: int) -> Described:
    values = {name: _as_4d(call.tensors[name].detach()) for name in "qkv"}
    placements = {name: _placement(view) for name, view in values.items()}
    options = tuple((name, each) for name, each in call.options.items() if name not in ("attn_mask", "dropout_p"))
    problem = _base_problem(call.q.dtype, rank, options, *placements.values())
    if any(problem.shape(name) != view.shape for name, view in values.items()):
        shapes = ", ".join(str(list(view.shape)) for view in values.values())
        raise _UnsupportedBroadcast(f"no case has the shapes {shapes}")
    storages = [view.untyped_storage().data_ptr() for view in values.values()]
    axes: dict[str, Any] = {}
    pattern = None
    if "mask" in call.tensors:
        mask = call.tensors["mask"].detach()
        placements["mask"], stored = _placement(mask), without_expanded_dims(mask)
        # The layout `expanded` describes such a mask by its stored elements, with the stride-0 dims cut to 1.
        is_expanded = mask.shape == problem.score_shape and stored.is_contiguous() and not mask.storage_offset()
        values["mask"] = stored if is_expanded and "mask" not in call.needs_grad else mask
        axes, pattern = mask_axes(values["mask"], problem)
    sharing = tuple(map(storages.index, storages))
    case, note = _case(problem, tuple(axes.items()), call.options.get("dropout_p"), tuple(placements.items()), sharing)
    if pattern is not None and case.problem.shape("mask") != values["mask"].shape:
        raise _UnsupportedBroadcast(f"its mask has the shape {list(values['mask'].shape)}")
    return Described(case, values, problem.at_rank(problem.shape("grad_out")), pattern, note, autograd_axis())


@_cached
def _case(
    problem: Problem, mask: _Items, dropout: float | None, found: _Items, storages: tuple[int, ...]
) -> tuple[Case, str | None]:
    """Returns the case, and a note if it differs from the call. Q, K and V share a storage where `storages` agree."""
    problem, note = replace(problem, **dict(mask)), None
    try:
        problem = replace(problem, dropout=dropout or 0.0)
    except CaseError as error:
        note = f"recorded without its dropout: {error}"
    placements = dict(found)
    storage = dict(zip("qkv", storages, strict=True))
    pairs = [(one, other) for one, other in itertools.combinations("qkv", 2) if storage[one] == storage[other]]
    # Tensors with one storage share a buffer, unless any of them overlap. Then each needs its own to keep its values.
    if not any(placements[one].may_share_elements(placements[other]) for one, other in pairs):
        placements |= {name: replace(placements[name], shared="a") for name in itertools.chain(*pairs)}
    return Case.of(**vars(problem), **_layouts(problem, placements)), note


@_cached
def _with_gradients(case: Case, needs_grad: tuple[str, ...], grad_out: Placement, autograd: str) -> Case:
    axes: dict[str, Any] = {
        "grads": "".join(name[0] for name in needs_grad),
        "grad_out_repeats": _stride_0_dims(grad_out),
    }
    layouts = _layouts(replace(case.problem, **axes), {"grad_out": grad_out})
    return Case.of(**{**case.axes(), **axes, **layouts, "autograd": autograd})


def _as_4d(tensor: Tensor) -> Tensor:
    return tensor[(None,) * (4 - tensor.dim())] if tensor.dim() < 4 else tensor.flatten(0, -4)


def _stride_0_dims(view: Placement) -> str:
    dims = zip("bhld", view.shape, view.strides, strict=True)
    return "".join(letter for letter, size, stride in dims if size > 1 and stride == 0)


@_cached
def _base_problem(dtype: torch.dtype, rank: int, given: _Items, q: Placement, k: Placement, v: Placement) -> Problem:
    """Returns the problem without the call's mask and dropout."""
    options = dict(given)
    heads = q.shape[1] if options.get("enable_gqa") else max(q.shape[1], k.shape[1])
    axes = {
        "dtype": _DTYPE_NAMES[dtype],
        "batch": max(q.shape[0], k.shape[0]),
        "heads": heads,
        "kv_heads": k.shape[1] if options.get("enable_gqa") else heads,
        "q_len": q.shape[2],
        "kv_len": k.shape[2],
        "head_dim": q.shape[3],
        "v_dim": v.shape[3],
        "rank": rank,
        "causal": options.get("is_causal", False),
        "scale": options.get("scale"),
        "softcap": options.get("softcap", 0.0),
        **{f"{name}_repeats": _stride_0_dims(view) for name, view in zip("qkv", (q, k, v), strict=True)},
    }
    try:
        problem = Problem(**axes)
    except TooLarge:
        problem = Problem(**axes, huge=True)
    for broadcast in AXIS_CHOICES["broadcast"]:
        if (problem.shape("q"), problem.shape("k")) == (q.shape, k.shape):
            break
        if problem.kv_heads == heads or broadcast.endswith("batch"):
            problem = replace(problem, broadcast=broadcast)
    return problem


def mask_axes(mask: Tensor, problem: Problem) -> tuple[dict[str, Any], bytes]:
    """Returns the axes that describe a real mask, and its visible keys as packed bits."""
    if not 1 <= mask.dim() <= 4 or mask.dtype not in (torch.bool, torch.float32, getattr(torch, DTYPES[problem.dtype])):
        raise CaseError(f"its mask is {mask.dim()}-D, in {mask.dtype}")
    if mask.numel() > MAX_TENSOR_ELEMENTS:
        raise TooLarge(f"a mask may hold at most {MAX_TENSOR_ELEMENTS:,} elements")
    dims = zip("bhqk"[-mask.dim() :], mask.shape, problem.score_shape[-mask.dim() :], strict=True)
    shape = "".join(letter if size == full != 1 else "1" for letter, size, full in dims)
    axes = {"mask": "captured", "mask_shape": shape}
    visible = mask if mask.dtype == torch.bool else ~(mask < HIDDEN_BELOW)
    if mask.dtype != torch.bool:
        axes["mask_type"] = "fp32" if mask.dtype == torch.float32 else "additive"
        axes["mask_fill"] = _nearest_fill(mask.masked_fill(visible, -math.inf))
        axes["mask"] = "captured_bias" if mask.masked_fill(~visible, 0).any() else "captured"
    axes["pattern"], bits = pack_pattern(visible.cpu().numpy())
    return axes, bits


def _nearest_fill(hidden: Tensor) -> str:
    """Returns the `mask_fill` that is nearest to the values that hide keys."""
    largest = float(hidden.max()) if hidden.numel() else -math.inf
    if largest == -math.inf:
        return "-inf"
    if largest < torch.finfo(hidden.dtype).min / 2:
        return "min"
    return "-1e9" if largest < -1e6 else "-1e4"


def _placement(view: Tensor) -> Placement:
    return Placement(tuple(view.shape), tuple(view.stride()), 0, int(view.storage_offset()))


def _layouts(problem: Problem, placements: dict[str, Placement]) -> dict[str, str]:
    """Returns each tensor's layout axis: a layout's name where one matches exactly, and otherwise explicit strides."""

    def matches(name: str, layout: str) -> bool:
        if layout not in layout_names(name):
            return False
        named, real = place(problem, name, layout), placements[name]
        same_strides = named.strides[-problem.rank :] == real.strides[-problem.rank :]
        return same_strides and (named.shape, named.offset) == (real.shape, real.offset)

    layouts: dict[str, str] = {}
    shared = {name: placement for name, placement in placements.items() if placement.shared}
    packings = [each for each in ("packed_qkv", "packed_kv") if shared and all(matches(name, each) for name in shared)]
    for name, placement in placements.items():
        if placement.shared:
            start = min(each.offset for each in shared.values())
            layouts[name] = packings[0] if packings else _explicit_layout(placement, start)
        elif name == "mask" and placement.shape != problem.shape(name):
            layouts[name] = "expanded"  # Its strides on dims of size 1 may differ, but no kernel steps along those.
        else:
            # Tensors with the same packed layout would share a buffer, and this tensor shares none.
            excluded = {each for each in (*packings[:1], *layouts.values()) if each.startswith("packed")}
            if name != "mask" and not problem.repeats(name):
                excluded.add("expanded")
            matching = (each for each in layout_names(name) if each not in excluded and matches(name, each))
            layouts[name] = next(matching, None) or _explicit_layout(placement, placement.offset)
    return {f"{name}_layout": layout for name, layout in layouts.items()}


def _explicit_layout(placement: Placement, start: int) -> str:
    """Returns a layout of explicit strides. `start` is the lowest offset of any view of the same buffer."""
    offset = placement.offset - (start - start % _ALIGNMENT if start > _FAR_OFFSET else 0)
    buffer = f".{placement.shared}" if placement.shared else ""
    return "x".join(map(str, placement.strides)) + buffer + (f"+{offset}" if offset else "")
