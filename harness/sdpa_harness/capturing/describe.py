"""Describes a real SDPA call as a case."""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sdpa_cases import Case, CaseError
from sdpa_cases.axes import DTYPES, NAMED_AXES
from sdpa_cases.captured import pack_pattern
from sdpa_cases.errors import TooLarge
from sdpa_cases.kinds.dense import MAX_TENSOR_ELEMENTS, DenseProblem
from sdpa_cases.operands.layouts import layout_names, place
from sdpa_cases.operands.placement import Placement
from sdpa_cases.operands.tensors import stored_once
from sdpa_cases.problem import Problem
from sdpa_harness.capturing.intercept import Call

_DTYPE_NAMES = {getattr(torch, long): short for short, long in DTYPES.items()}
_HIDING = -(2**13)  # An additive mask hides a key below this value, which is above -1e4 as bf16 rounds it.
_FAR_OFFSET = 2**24  # A view that starts further into its storage keeps only its alignment.
_ALIGNMENT = 2**12  # That alignment is kept modulo this many elements.
_cached = functools.lru_cache(maxsize=256)  # A model's layers repeat a few calls.


@dataclass(frozen=True)
class Described:
    case: Case
    values: dict[str, Tensor]  # These are the call's tensors, in the problem's shapes.
    out_shape: tuple[int, ...]  # This is the shape that the call itself must give.
    pattern: bytes | None = None
    note: str | None = None  # It says how the case differs from the call.
    autograd: str = "plain"  # A case takes this axis only once it has a backward.

    def with_backward(self, learned: Sequence[str], grad_out: Tensor) -> "Described":
        view = _four_dims(grad_out.detach())
        case = _with_gradients(self.case, tuple(learned), _placement(view), self.autograd)
        return replace(self, case=case, values={**self.values, "grad_out": view})


def describe(call: Call) -> Described:
    """Returns a call on plain tensors as a case. Raises CaseError, with the reason, if no case can stand for it."""
    ranks = {call.q.dim(), call.k.dim(), call.v.dim()}
    if min(ranks) < 2:
        raise CaseError("Q, K or V has fewer than two dims")
    if call.q.dtype not in _DTYPE_NAMES or not call.q.dtype == call.k.dtype == call.v.dtype:
        raise CaseError(f"its dtypes are {call.q.dtype}, {call.k.dtype} and {call.v.dtype}")
    call = call.mapped(Tensor.detach) if "mask" not in call.learned else call
    if "mask" in call.tensors and call.options.get("is_causal"):
        call = causal_as_mask(call)
    if max(ranks) <= 4:
        with contextlib.suppress(_OtherShapes):
            found = _describe(call, max(ranks))
            return found if len(ranks) == 1 else replace(found, note=f"recorded with Q, K and V all {max(ranks)}-D")
    folded, out_shape = _folded(call)
    return replace(_describe(folded, 4), out_shape=out_shape, note="recorded with its leading dims as one batch")


def causal_as_mask(call: Call, diagonal: int = 0) -> Call:
    """Returns the call with its causality spelled out in its mask."""
    lower = torch.ones(call.q.shape[-2], call.k.shape[-2], dtype=torch.bool, device=call.q.device).tril(diagonal)
    return Call.of(call.q, call.k, call.v, **showing_only(call, lower).options | {"is_causal": False})


def showing_only(call: Call, visible: Tensor) -> Call:
    """Returns the call with a mask that also hides the keys where `visible` is False."""
    mask = call.tensors.get("mask", visible)
    return call.holding(mask=mask & visible if mask.dtype == torch.bool else torch.where(visible, mask, -math.inf))


class _OtherShapes(CaseError):
    """The tensors broadcast in a way that no case does."""


def _folded(call: Call) -> tuple[Call, tuple[int, ...]]:
    """Returns the call with all broadcasting spelled out and one batch dim, and the shape of the original's output."""
    own_dims = 3 if call.options.get("enable_gqa") else 2
    try:
        leading = torch.broadcast_shapes(*(each.shape[:-own_dims] for each in call.tensors.values()))
    except RuntimeError:
        raise CaseError("its tensors do not broadcast") from None
    full = {name: each.expand(*leading, *each.shape[-own_dims:]) for name, each in call.tensors.items()}
    if "mask" in full and call.tensors["mask"].dim() <= 2:
        del full["mask"]
    out_shape = (*full["q"].shape[:-1], call.v.shape[-1])
    return call.holding(**{name: _four_dims(each) for name, each in full.items()}), out_shape


def _describe(call: Call, rank: int) -> Described:
    values = {name: _four_dims(call.tensors[name].detach()) for name in "qkv"}
    placements = {name: _placement(view) for name, view in values.items()}
    options = tuple((name, each) for name, each in call.options.items() if name not in ("attn_mask", "dropout_p"))
    problem = _unmasked_problem(call.q.dtype, rank, options, *placements.values())
    if any(problem.shape(name) != view.shape for name, view in values.items()):
        raise _OtherShapes(f"no case has the shapes {', '.join(str(list(each.shape)) for each in values.values())}")
    storages = [view.untyped_storage().data_ptr() for view in values.values()]
    axes: dict[str, Any] = {}
    pattern = None
    if "mask" in call.tensors:
        mask = call.tensors["mask"].detach()
        placements["mask"] = _placement(mask)
        values["mask"] = _unexpanded(mask, problem) if "mask" not in call.learned else mask
        axes, pattern = mask_axes(values["mask"], problem)
    sharing = tuple(map(storages.index, storages))
    case, note = _case(problem, tuple(axes.items()), call.options.get("dropout_p"), tuple(placements.items()), sharing)
    if pattern is not None and case.problem.shape("mask") != values["mask"].shape:
        raise _OtherShapes(f"its mask has the shape {list(values['mask'].shape)}")
    return Described(case, values, problem.at_rank(problem.shape("grad_out")), pattern, note, _autograd())


def _autograd() -> str:
    """Tells whether save_on_cpu will give the backward contiguous copies. Before 2.8, torch does not show its hooks."""
    hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)(False)
    if not hooks or not getattr(hooks[0], "__qualname__", "").startswith("save_on_cpu."):
        return "plain"
    return "save_on_cpu" if inspect.getclosurevars(hooks[0]).nonlocals.get("pin_memory") else "plain"


@_cached
def _case(
    problem: Problem,
    mask: tuple[tuple[str, Any], ...],
    dropout: float | None,
    found: tuple[tuple[str, Placement], ...],
    storages: tuple[int, ...],
) -> tuple[Case, str | None]:
    problem, note = replace(problem, **dict(mask)), None
    try:
        problem = replace(problem, dropout=dropout or 0.0)
    except CaseError as error:
        note = f"recorded without its dropout: {error}"
    placements = dict(found)
    placements |= _sharing({name: (placements[name], each) for name, each in zip("qkv", storages, strict=True)})
    return Case.of(**vars(problem), **_layouts(problem, tuple(placements.items()))), note


@_cached
def _with_gradients(case: Case, learned: tuple[str, ...], grad_out: Placement, autograd: str) -> Case:
    axes: dict[str, Any] = {"grads": "".join(name[0] for name in learned), "grad_out_repeats": _repeats(grad_out)}
    layouts = _layouts(replace(case.problem, **axes), (("grad_out", grad_out),))
    return Case.of(**{**case.axes(), **axes, **layouts, "autograd": autograd})


def _four_dims(tensor: Tensor) -> Tensor:
    return tensor[(None,) * (4 - tensor.dim())] if tensor.dim() < 4 else tensor.flatten(0, -4)


def _repeats(view: Placement) -> str:
    dims = zip("bhld", view.shape, view.strides, strict=True)
    return "".join(letter for letter, size, stride in dims if size > 1 and stride == 0)


@_cached
def _unmasked_problem(
    dtype: torch.dtype, rank: int, given: tuple[tuple[str, Any], ...], q: Placement, k: Placement, v: Placement
) -> Problem:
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
        **{f"{name}_repeats": _repeats(view) for name, view in zip("qkv", (q, k, v), strict=True)},
    }
    try:
        problem = DenseProblem(**axes)
    except TooLarge:
        problem = DenseProblem(**axes, huge=True)
    for broadcast in NAMED_AXES["broadcast"]:
        if (problem.shape("q"), problem.shape("k")) == (q.shape, k.shape):
            break
        if problem.kv_heads == heads or broadcast.endswith("batch"):
            problem = replace(problem, broadcast=broadcast)
    return problem


def _unexpanded(mask: Tensor, problem: Problem) -> Tensor:
    """Returns the mask with its stride-0 dims cut to 1 if the layout `expanded` describes it, or else unchanged."""
    stored = stored_once(mask)
    fits = mask.shape == problem.score_shape and stored.is_contiguous() and not mask.storage_offset()
    return stored if fits else mask


def mask_axes(mask: Tensor, problem: Problem) -> tuple[dict[str, Any], bytes]:
    if not 1 <= mask.dim() <= 4 or mask.dtype not in (torch.bool, torch.float32, getattr(torch, DTYPES[problem.dtype])):
        raise CaseError(f"its mask is {mask.dim()}-D, in {mask.dtype}")
    if mask.numel() > MAX_TENSOR_ELEMENTS:
        raise TooLarge(f"a mask may hold at most {MAX_TENSOR_ELEMENTS:,} elements")
    dims = zip("bhqk"[-mask.dim() :], mask.shape, problem.score_shape[-mask.dim() :], strict=True)
    axes = {
        "mask": "captured",
        "mask_shape": "".join(letter if size == full != 1 else "1" for letter, size, full in dims),
    }
    visible = mask if mask.dtype == torch.bool else ~(mask < _HIDING)
    if mask.dtype != torch.bool:
        axes["mask_type"] = "fp32" if mask.dtype == torch.float32 else "additive"
        axes["mask_fill"] = _fill(mask.masked_fill(visible, -math.inf))
        axes["mask"] = "captured_bias" if mask.masked_fill(~visible, 0).any() else "captured"
    axes["pattern"], bits = pack_pattern(visible.cpu().numpy())
    return axes, bits


def _fill(hidden: Tensor) -> str:
    """Returns the `mask_fill` that is nearest to the values that hide keys."""
    mildest = float(hidden.max()) if hidden.numel() else -math.inf
    if mildest == -math.inf:
        return "-inf"
    return "min" if mildest < torch.finfo(hidden.dtype).min / 2 else "-1e9" if mildest < -1e6 else "-1e4"


def _placement(view: Tensor) -> Placement:
    return Placement(tuple(view.shape), tuple(view.stride()), 0, int(view.storage_offset()))


def _sharing(found: dict[str, tuple[Placement, int]]) -> dict[str, Placement]:
    """Marks the tensors that share a storage. If any share elements too, none is marked, so each keeps its values."""
    placements = {name: placement for name, (placement, _) in found.items()}
    pairs = [(one, other) for one, other in itertools.combinations(found, 2) if found[one][1] == found[other][1]]
    if any(placements[one].may_share_elements(placements[other]) for one, other in pairs):
        return placements
    return placements | {name: replace(placements[name], shared="a") for pair in pairs for name in pair}


def _layouts(problem: Problem, found: tuple[tuple[str, Placement], ...]) -> dict[str, str]:
    """Returns each tensor's layout: a name where one matches exactly, and otherwise explicit strides."""
    shared = {name: placement for name, placement in found if placement.shared}
    packing = next((each for each in ("packed_qkv", "packed_kv") if _all_fit(problem, shared, each)), None)
    layouts: dict[str, str] = {}
    for name, placement in found:
        if placement.shared:
            layouts[name] = packing or _stated(placement, min(each.offset for each in shared.values()))
            continue
        taken = {each for each in (packing, *layouts.values()) if each and each.startswith("packed")}
        unfit = {"expanded"} if name != "mask" and not problem.repeats(name) else set()
        names = (each for each in layout_names(name) if each not in taken | unfit)
        fitting = next((each for each in names if _all_fit(problem, {name: placement}, each)), None)
        # An expanded mask's strides on dims of size 1 are its own, and no kernel steps along those.
        expanded = name == "mask" and placement.shape != problem.shape(name)
        layouts[name] = "expanded" if expanded else fitting or _stated(placement, placement.offset)
    return {f"{name}_layout": layout for name, layout in layouts.items()}


def _all_fit(problem: Problem, placements: dict[str, Placement], layout: str) -> bool:
    def outline(placement: Placement) -> tuple[object, ...]:
        return placement.shape, placement.strides[-problem.rank :], placement.offset

    return bool(placements) and all(
        layout in layout_names(name) and outline(place(problem, name, layout)) == outline(placement)
        for name, placement in placements.items()
    )


def _stated(placement: Placement, start: int) -> str:
    """Returns a layout of explicit strides. `start` is the lowest offset of any view of the same buffer."""
    offset = placement.offset - (start - start % _ALIGNMENT if start > _FAR_OFFSET else 0)
    buffer = f".{placement.shared}" if placement.shared else ""
    return "x".join(map(str, placement.strides)) + buffer + (f"+{offset}" if offset else "")
