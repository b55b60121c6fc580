"""Computes the traits that compare strides in a backward which allocates each result like its input.

That is flash-attn's way. It holds tensors as (B, S, H, D), and copies an input unless its features are adjacent.

Computes traits, which are facts about a case that follow from several axes at once.
"""

import math
from collections.abc import Callable

from sdpa_cases.case import Case
from sdpa_cases.kinds.packed import PackedProblem
from sdpa_cases.operands import features, masks
from sdpa_cases.operands.layouts import element_bytes, place
from sdpa_cases.operands.overlap import first_at_address
from sdpa_cases.operands.packing import Packing
from sdpa_cases.operands.placement import Placement
from sdpa_cases.problem import Problem

_BSHD = (0, 2, 1, 3)


def _given(case: Case, tensor: str) -> Placement:
    """Padding the features to a multiple of 8 makes a copy."""
    given = case.placements()[tensor]
    return Placement.dense(given.shape, _BSHD) if given.shape[3] % 8 else given


def _read(given: Placement) -> Placement:
    return given if given.strides[3] == 1 else Placement.dense(given.shape, _BSHD)


def _like(given: Placement) -> Placement:
    """Follows `torch.empty_like`, which keeps the order of the strides and leaves a dim of stride 0 in its place."""
    moving = (dim for dim in _BSHD if given.strides[dim])
    by_stride = iter(sorted(moving, key=lambda dim: (-given.strides[dim], -given.shape[dim])))
    return Placement.dense(given.shape, tuple(next(by_stride) if given.strides[dim] else dim for dim in _BSHD))


def _differ(one: Placement, other: Placement, dims: tuple[int, ...] = _BSHD) -> bool:
    return any(one.shape[dim] > 1 and one.strides[dim] != other.strides[dim] for dim in dims)


def _has_dense_backward(case: Case) -> bool:
    return bool(case.problem.grads) and not case.problem.why_no_layouts


def grad_out_strides_differ(case: Case) -> bool:
    """Returns whether grad_out has other strides than an output that is allocated like Q."""
    return _has_dense_backward(case) and _differ(_like(_read(_given(case, "q"))), _read(_given(case, "grad_out")))


def dk_head_stride_differs(case: Case) -> bool:
    """Returns whether K's heads lie at another distance than dK's."""
    return _has_dense_backward(case) and _differ(_read(k := _given(case, "k")), _like(k), (1,))


def dv_strides_differ(case: Case) -> bool:
    """Returns whether dV has other strides than dK."""
    return _has_dense_backward(case) and _differ(_like(_given(case, "k")), _like(_given(case, "v")))


# These masks show each row a key whatever the sizes, so there is no need to build one and look.
MASKS_WITHOUT_HIDDEN_ROWS = ("all", "holes", "padding", "left_padding", "lower", "late")


def _empty_rows(case: Case) -> bool:
    problem = case.problem
    if isinstance(problem, PackedProblem):
        return False  # The dense form has some, but no kernel sees them.
    if problem.features and not problem.pattern:
        hidden = features.hidden_by_position(problem, slice(None))
        by_mask = ~masks.visible_keys(problem) if problem.mask != "none" and problem.mask_fill == "-inf" else False
        return bool((hidden | by_mask).all(-1).any())
    return case.problem.kv_len == 0 or (case.problem.mask_fill == "-inf" and has_hidden_rows(case))


def has_hidden_rows(case: Case) -> bool:
    """Returns whether the mask hides every key from some row, whatever its fill value."""
    problem = case.problem
    if problem.mask == "none" or problem.is_empty or problem.huge:
        return False
    if problem.pattern:  # The pattern's name counts such rows, so that reports need no capture.
        return not problem.pattern.endswith(".0")
    if problem.mask in MASKS_WITHOUT_HIDDEN_ROWS and not problem.mask_overlap:
        return False
    visible = masks.visible_keys(problem)
    if problem.mask_overlap:
        visible = visible.ravel()[first_at_address(problem, "mask")]
    return not visible.any(-1).all()


def _rows_overlap(case: Case) -> bool:
    return any(
        each.shape[2] > 1 and each.strides[2] < each.shape[3] and each.strides[3] == 1
        for tensor, each in case.placements().items()
        if tensor != "mask"
    )


def _backward_of_sliding_rows(case: Case) -> bool:
    """Returns whether there is a backward, and each row of Q or K starts partway into the one before."""
    q_and_k = (case.placements()[tensor] for tensor in "qk")
    return bool(case.problem.grads) and any(
        each.shape[2] > 1 and 0 < each.strides[2] < each.shape[3] for each in q_and_k
    )


def _mask_broadcasts_keys(case: Case) -> bool:
    return case.problem.mask_shape.endswith("1") and case.problem.kv_len > 1


def _query_strides_tie(case: Case) -> bool:
    """Returns whether Q's last dim and a shorter dim both have stride 1."""
    q = place(case.problem, "q", case.layouts.q)
    return q.strides[3] == 1 and any(
        step == 1 < size < q.shape[3] for size, step in zip(q.shape, q.strides, strict=True)
    )


def _passed_as_they_are(case: Case) -> list[str]:
    """Returns the tensors whose memory can reach a kernel. torch converts a bool mask into a new tensor."""
    return [tensor for tensor in case.placements() if tensor != "mask" or case.problem.mask_dtype != "bool"]


def _unaligned_input(case: Case) -> bool:
    """Returns whether the address of an input, or an outer stride of Q, K or V, is no multiple of 16 bytes."""
    for tensor in _passed_as_they_are(case):
        placement = case.placements()[tensor]
        strides = placement.strides[:-1] if tensor in ("q", "k", "v") else ()
        if any(step * element_bytes(case.problem, tensor) % 16 for step in (placement.offset, *strides)):
            return True
    return False


def _misaligned_batch_stride(case: Case) -> bool:
    q_and_k = (case.placements()[tensor] for tensor in "qk")
    return any(each.shape[0] > 1 and each.strides[0] * element_bytes(case.problem, "q") % 16 for each in q_and_k)


def _lone_row_on_shared_kv(case: Case) -> bool:
    """Returns whether efficient attention's last tile holds one masked query, and the heads share K and V."""
    problem = case.problem
    tile = 64 if max(problem.head_dim, problem.v_dim) <= 128 else 32
    if problem.q_len % tile != 1 or any(case.placements()[tensor].strides[1] for tensor in "kv"):
        return False
    has_future_keys = TRAITS["is_causal"](case) and problem.kv_len > problem.q_len
    return has_future_keys or (TRAITS["passes_a_mask"](case) and problem.q_len > 1)


def _misaligned_forward(case: Case) -> bool:
    return any(case.misaligns(tensor) for tensor in _passed_as_they_are(case) if tensor != "grad_out")


def _large_scores(case: Case) -> bool:
    """Returns whether all scores of a row may lie far from 0. Those of normal values at the default scale do not."""
    problem = case.problem
    return problem.values != "normal" or problem.scale is not None or problem.is_captured or has_hidden_rows(case)


def _request_without_keys(case: Case) -> bool:
    """Returns whether a packed kernel gets a row with no key. Flattening makes one of each padding token."""
    problem = case.problem
    if not isinstance(problem, PackedProblem):
        return False
    return any(not row.keys for step in problem.steps for row in Packing(problem).step(step).rows)


def _bias_becomes_is_causal(problem: Problem) -> bool:
    return problem.mask_type == "causal_bias" and (problem.mask == "lower" or problem.q_len == problem.kv_len)


def has_independent_errors(problem: Problem) -> bool:
    """Returns whether there are enough different rows, with different weights, for statistical tests of the errors."""
    return (
        problem.values in ("normal", "large", "wide", "offset")
        and not problem.data
        and not any(problem.repeats(tensor) or problem.overlap(tensor) for tensor in problem.tensors)
        and problem.broadcast == "none"
        and min(problem.head_dim, problem.v_dim, problem.kv_len) >= 8
        and problem.batch * problem.heads * problem.q_len >= 16
        and abs(problem.effective_scale) * math.sqrt(problem.head_dim) >= 1 / 4
    )


TRAITS: dict[str, Callable[[Case], bool]] = {
    "empty_rows": _empty_rows,
    "hidden_rows": has_hidden_rows,
    "v_row_stride_differs": lambda case: len({case.placements()[tensor].strides[2] for tensor in "kv"}) > 1,
    "rows_overlap": _rows_overlap,
    "backward_of_sliding_rows": _backward_of_sliding_rows,
    "mask_broadcasts_keys": _mask_broadcasts_keys,
    "mask_broadcasts_rows": lambda case: (
        case.problem.mask != "none" and "q" not in case.problem.mask_shape and case.problem.q_len > 1
    ),
    "is_causal": lambda case: case.problem.is_causal or _bias_becomes_is_causal(case.problem),
    "passes_a_mask": lambda case: case.problem.mask != "none" and not _bias_becomes_is_causal(case.problem),
    "query_strides_tie": _query_strides_tie,
    "unaligned_input": _unaligned_input,
    "misaligned": lambda case: any(map(case.misaligns, _passed_as_they_are(case))),
    "misaligned_forward": _misaligned_forward,
    "misaligned_v": lambda case: case.misaligns("v"),
    "misaligned_batch_stride": _misaligned_batch_stride,
    "lone_row_on_shared_kv": _lone_row_on_shared_kv,
    "large_scores": _large_scores,
    "hides_keys": lambda case: case.problem.is_causal or case.problem.mask != "none",
    "v_dim_differs": lambda case: case.problem.v_dim != case.problem.head_dim,
    "more_queries_than_keys": lambda case: case.problem.q_len > case.problem.kv_len,
    "request_without_keys": _request_without_keys,
    "grad_out_strides_differ": grad_out_strides_differ,
    "dk_head_stride_differs": dk_head_stride_differs,
    "dv_strides_differ": dv_strides_differ,
}
