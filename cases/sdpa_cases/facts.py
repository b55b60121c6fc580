"""The table of facts: properties of a case that no single axis states, such as "a row with no visible key".

`--where` and known issues refer to a fact by name. Triggers (what a failure needs) and reports use its phrase.
Users store the names, so a name must keep its meaning. docs/reference.md lists them.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from sdpa_cases import features, masks
from sdpa_cases.axes import AXES, TENSORS
from sdpa_cases.case import Case
from sdpa_cases.layouts import Placement, element_bytes, first_at_address
from sdpa_cases.packed import PackedProblem, Packing, Row, Steps
from sdpa_cases.problem import Problem

Predicate = Callable[[Case], bool]

TENSOR_NAMES = {"q": "Q", "k": "K", "v": "V", "mask": "the mask", "grad_out": "grad_out"}
# These masks leave each row a visible key at any size, so the mask need not be built to find that out.
MASKS_WITHOUT_HIDDEN_ROWS = ("all", "holes", "padding", "left_padding", "lower", "late")
_BSHD = (0, 2, 1, 3)


@dataclass(frozen=True)
class Fact:
    name: str
    phrase: str  # It completes "The failure needs ...".
    predicate: Predicate
    topic: str = ""  # Such as "mask". A fact without a topic describes one known fault, and is never a trigger.

    def __call__(self, case: Case) -> bool:
        return self.predicate(case)


# Masks and values


def has_hidden_rows(case: Case) -> bool:
    """Returns whether the mask hides every key from some row, whatever its fill value."""
    problem = case.problem
    if problem.mask == "none" or problem.is_empty or problem.huge:
        return False
    if problem.pattern:  # A recorded mask's name ends in the number of such rows, so reports need not load it.
        return not problem.pattern.endswith(".0")
    if problem.mask in MASKS_WITHOUT_HIDDEN_ROWS and not problem.mask_overlap:
        return False
    visible = masks.visible_keys(problem)
    if problem.mask_overlap:
        visible = visible.ravel()[first_at_address(problem, "mask")]
    return not visible.any(-1).all()


def _has_empty_rows(case: Case) -> bool:
    problem = case.problem
    if packed_steps(case):
        return False  # Padding the requests to one length makes empty rows, but no kernel receives them.
    if problem.features and not problem.pattern:
        hidden = features.hidden_by_position(problem, slice(None))
        if problem.mask != "none" and problem.mask_fill == "-inf":
            hidden = hidden | ~masks.visible_keys(problem)
        return bool(hidden.all(-1).any())
    return problem.kv_len == 0 or (problem.mask_fill == "-inf" and has_hidden_rows(case))


def _has_row_without_visible_key(case: Case) -> bool:
    return has_hidden_rows(case) or _has_empty_rows(case)


def _has_mask(case: Case) -> bool:
    return case.problem.mask != "none"


def _has_bias(case: Case) -> bool:
    return case.problem.mask_dtype != "bool" and case.problem.mask in masks.BIASED_MASKS


def _mask_differs_between_heads(case: Case) -> bool:
    if not _has_mask(case) or "h" not in case.problem.mask_shape or case.problem.huge:
        return False
    visible = masks.visible_keys(case.problem)
    return _has_bias(case) or bool((visible != visible[..., :1, :, :]).any())


def _mask_broadcasts_keys(case: Case) -> bool:
    return case.problem.mask_shape.endswith("1") and case.problem.kv_len > 1


def _mask_broadcasts_rows(case: Case) -> bool:
    return _has_mask(case) and "q" not in case.problem.mask_shape and case.problem.q_len > 1


def _bias_becomes_is_causal(problem: Problem) -> bool:
    """Returns whether torch turns a CausalBias into `is_causal=True`, and not into a mask."""
    return problem.mask_type == "causal_bias" and (problem.mask == "lower" or problem.q_len == problem.kv_len)


def _is_causal(case: Case) -> bool:
    return case.problem.is_causal or _bias_becomes_is_causal(case.problem)


def _passes_a_mask(case: Case) -> bool:
    return _has_mask(case) and not _bias_becomes_is_causal(case.problem)


def _has_large_scores(case: Case) -> bool:
    """Returns whether all scores of a row may lie far from 0. With normal values at the default scale they do not."""
    problem = case.problem
    return problem.values != "normal" or problem.scale is not None or problem.is_captured or has_hidden_rows(case)


def has_independent_errors(problem: Problem) -> bool:
    """Returns whether there are enough different rows, with different weights, for statistical tests of the errors."""
    return (
        problem.values in ("normal", "large", "wide", "offset")
        and not problem.data
        and not problem.repeats_or_overlaps
        and problem.broadcast == "none"
        and min(problem.head_dim, problem.v_dim, problem.kv_len) >= 8
        and problem.batch * problem.heads * problem.q_len >= 16
        and abs(problem.effective_scale) * math.sqrt(problem.head_dim) >= 1 / 4
    )


def _feature_fact(axis: str) -> Fact:
    phrase = AXES[axis].phrase or axis.replace("_", " ")
    return Fact(f"has_{axis}", phrase, lambda case: axis in case.problem.features, axis)


def _gradient_fact(letter: str, name: str, phrase: str, wanted: bool = True) -> Fact:
    return Fact(name, phrase, lambda case: (letter in case.problem.grads) == wanted, "gradients")


# Strides and alignment


class _View:
    """How one tensor of a case lies in memory, with leading dims of size 1 added to make four."""

    def __init__(self, placement: Placement, element_bytes: int) -> None:
        self.shape, self.strides = (1, 1, 1, *placement.shape)[-4:], (0, 0, 0, *placement.strides)[-4:]
        self.rank, self.offset, self.shared = len(placement.shape), placement.offset, placement.shared
        self._element_bytes = element_bytes

    def is_unaligned(self, *distances: int) -> bool:
        """Returns whether any of these numbers of elements is no multiple of the 16 bytes that a GPU loads at once."""
        return any(distance * self._element_bytes % 16 for distance in distances)

    def is_strided(self, *dims: int) -> bool:
        """Returns whether any of these dims has another stride than in a contiguous tensor. Size 1 does not count."""
        contiguous = Placement.dense(self.shape).strides
        return any(self.shape[dim] > 1 and self.strides[dim] != contiguous[dim] for dim in dims)

    def rows_overlap(self) -> bool:
        return self.shape[2] > 1 and self.strides[2] < self.shape[3] and self.strides[3] == 1


@functools.lru_cache(maxsize=4)  # Callers ask for several facts of one case in a row.
def _views(case: Case) -> dict[str, _View]:
    return {name: _View(each, element_bytes(case.problem, name)) for name, each in case.placements().items()}


def _any_view(tensors: str, test: Callable[[_View], bool]) -> Predicate:
    """Returns a predicate that is true if the test holds for any of these tensors that a case has."""
    names = tensors.split()
    return lambda case: any(test(view) for name, view in _views(case).items() if name in names)


def is_misaligned(case: Case, tensors: tuple[str, ...] = TENSORS) -> bool:
    """Returns whether the layout of any of these tensors breaks an alignment that a contiguous one would have."""
    for tensor, view in _views(case).items():
        if tensor not in tensors or not view.shape[3]:
            continue
        # torch itself pads a mask's rows, and rows whose length is not aligned.
        rows_matter = tensor != "mask" and view.strides[3] == 1 and not view.is_unaligned(view.shape[3])
        if not rows_matter and case.axis(f"{tensor}_layout").startswith("packed"):
            continue
        strides = [view.strides[dim] for dim in range(3) if rows_matter and view.shape[dim] > 1]
        if view.is_unaligned(view.offset, *strides):
            return True
    return False


def _misaligned_at_kernel(*tensors: str) -> Predicate:
    """Returns a predicate: one of these tensors, or an additive mask, is misaligned. torch copies a bool mask."""
    return lambda case: is_misaligned(case, tensors if case.problem.mask_dtype == "bool" else (*tensors, "mask"))


def _has_unaligned_input(case: Case) -> bool:
    """Returns whether an input's address, or an outer stride of Q, K or V, is unaligned, even if it is contiguous."""
    for tensor, view in _views(case).items():
        strides = view.strides[:3] if tensor in ("q", "k", "v") else ()
        if case.problem.dtype_of(tensor) != "bool" and view.is_unaligned(view.offset, *strides):
            return True
    return False


def _has_backward_of_overlapping_rows(case: Case) -> bool:
    """Returns whether there is a backward, and each row of Q or K starts partway into the one before."""
    rows_overlap = _any_view("q k", lambda view: view.shape[2] > 1 and 0 < view.strides[2] < view.shape[3])
    return bool(case.problem.grads) and rows_overlap(case)


def _has_two_unit_strides(view: _View) -> bool:
    """Returns whether the last dim and a shorter dim both have stride 1."""
    return view.strides[3] == 1 and any(view.strides[dim] == 1 < view.shape[dim] < view.shape[3] for dim in range(3))


def _has_one_row_tile_and_shared_kv(case: Case) -> bool:
    """Returns whether efficient attention's last tile holds one masked query, and the heads share K and V."""
    problem = case.problem
    tile = 64 if max(problem.head_dim, problem.v_dim) <= 128 else 32
    if problem.q_len % tile != 1 or any(_views(case)[tensor].strides[1] for tensor in "kv"):
        return False
    has_future_keys = _is_causal(case) and problem.kv_len > problem.q_len
    return has_future_keys or (_passes_a_mask(case) and problem.q_len > 1)


def _mask_dim_facts(dim: int, word: str) -> Iterator[Fact]:
    name, phrase = f"mask_{word}_dim", f"a mask whose {word} dim is"
    yield Fact(f"{name}_1", f"{phrase} 1", _any_view("mask", lambda view: view.shape[dim] == 1), "mask")
    if word != "key":  # A full key dim is the usual case, so it explains no failure.
        yield Fact(f"{name}_not_1", f"{phrase} not 1", _any_view("mask", lambda view: view.shape[dim] != 1), "mask")


def _layout_facts(tensor: str) -> Iterator[Fact]:
    def fact(name: str, phrase: str, test: Callable[[_View], bool]) -> Fact:
        return Fact(f"{tensor}_{name}", TENSOR_NAMES[tensor] + phrase, _any_view(tensor, test), "layout")

    def stride_facts(dim: int, word: str) -> Iterator[Fact]:
        name, phrase = f"{word}_stride", f"'s {word} stride to"
        yield fact(f"{name}_0", f"{phrase} be 0", lambda t: t.is_strided(dim) and t.strides[dim] == 0)
        yield fact(f"{name}_1", f"{phrase} be 1", lambda t: t.is_strided(dim) and t.strides[dim] == t.strides[3] == 1)
        yield fact(f"{name}_not_contiguous", f"{phrase} differ from a contiguous one", lambda t: t.is_strided(dim))

    unaligned = "not to be a multiple of 16 bytes"
    yield fact("contiguous", " to be contiguous", lambda t: not t.is_strided(0, 1, 2, 3))
    yield fact("not_contiguous", " not to be contiguous", lambda t: t.is_strided(0, 1, 2, 3))
    yield fact("last_stride_not_1", "'s last stride not to be 1", lambda t: t.is_strided(3))
    yield fact("address_unaligned", f"'s address {unaligned}", lambda t: t.is_unaligned(t.offset))
    yield fact("has_offset", " to have a storage offset", lambda t: t.offset != 0)
    for dim, word in enumerate(("batch", "head", "row")):
        yield from stride_facts(dim, word)
    yield fact("row_gaps", "'s row stride to exceed its width", lambda t: t.is_strided(2) and t.strides[2] > t.shape[3])
    yield fact("rows_overlap", "'s rows to overlap", _View.rows_overlap)
    yield fact("row_stride_unaligned", f"'s row stride {unaligned}", lambda t: t.is_unaligned(t.strides[2]))


def _row_stride_facts(one: str, other: str, name: str) -> Iterator[Fact]:
    def difference(case: Case) -> int:
        return _views(case)[one].strides[2] - _views(case)[other].strides[2]

    ours, theirs = f"{TENSOR_NAMES[one]}'s row stride", f"{TENSOR_NAMES[other]}'s"
    yield Fact(f"{name}_differs", f"{ours} to differ from {theirs}", lambda case: difference(case) != 0, "layout")
    yield Fact(f"{name}_larger", f"{ours} to exceed {theirs}", lambda case: difference(case) > 0, "layout")


def _kv_share_storage(case: Case) -> bool:
    return _views(case)["k"].shared is not None and _views(case)["k"].shared == _views(case)["v"].shared


def _strides(case: Case, tensor: str) -> tuple[int, ...] | None:
    return case.placements()[tensor].strides if tensor in case.problem.tensors else None


def _differ_in_flash(case: Case, one: str, other: str, dims: tuple[int, ...] = _BSHD) -> bool:
    """Returns whether two tensors of flash-attn's backward have different strides in any of these dims."""
    if not case.problem.grads or not case.problem.is_dense:
        return False
    ours, theirs = _flash_attn_placement(case, one), _flash_attn_placement(case, other)
    return any(ours.shape[dim] > 1 and ours.strides[dim] != theirs.strides[dim] for dim in dims)


def _flash_attn_placement(case: Case, tensor: str) -> Placement:
    """Returns where flash-attn holds an input, or a result, which it allocates like an input."""
    source = {"out": "q", "dk": "k", "dv": "v"}.get(tensor, tensor)
    given = case.placements()[source]
    # flash-attn copies an input to pad its head dim to a multiple of 8. After allocating dK and dV, it also copies an
    # input whose last stride is not 1.
    if given.shape[3] % 8 or (given.strides[3] != 1 and tensor not in ("dk", "dv")):
        return Placement.dense(given.shape, _BSHD)
    if tensor == source:
        return given
    # `torch.empty_like` keeps the order of the strides, and leaves a dim of stride 0 in its place.
    strided_dims = (dim for dim in _BSHD if given.strides[dim])
    by_stride = iter(sorted(strided_dims, key=lambda dim: (-given.strides[dim], -given.shape[dim])))
    return Placement.dense(given.shape, tuple(next(by_stride) if given.strides[dim] else dim for dim in _BSHD))


# Packed requests and earlier calls


def packed_steps(case: Case) -> Steps:
    """Returns the requests of each step. A dense case has none."""
    return case.problem.requests_by_step if isinstance(case.problem, PackedProblem) else ()


def _kernel_rows(case: Case) -> list[Row]:
    """Returns the sequences that a packed kernel gets in all steps. With `flattened`, each padding token is one."""
    if not isinstance(case.problem, PackedProblem):
        return []
    packing = Packing(case.problem)
    return [row for step in packed_steps(case) for row in packing.rows(step)]


def _request_facts() -> Iterator[Fact]:
    def splits(case: Case) -> set[tuple[int, ...]]:
        return {tuple(request.queries for request in step) for step in packed_steps(case)}

    def last_blocks(case: Case) -> list[int]:
        block = case.axis("block")
        return [row.keys % block for row in _kernel_rows(case) if block and row.queries and row.keys]

    fact = functools.partial(Fact, topic="requests")
    yield fact("multi_query_row", "a row with several queries", lambda c: any(r.queries > 1 for r in _kernel_rows(c)))
    yield fact("request_without_queries", "a request with no query", lambda c: any(0 in split for split in splits(c)))
    yield fact("split_changes", "a split that changes between steps", lambda case: len(splits(case)) > 1)
    yield fact("partial_last_block", "a partly filled last block", lambda case: any(last_blocks(case)))
    yield fact("full_last_block", "a request that fills its last block", lambda case: 0 in last_blocks(case))


def _earlier_call_facts() -> Iterator[Fact]:
    def difference(name: str, words: str, value: Callable[[Case], object]) -> Fact:
        def differs(case: Case) -> bool:
            return case.after is not None and value(case) not in (None, value(case.after))

        return Fact(f"earlier_call_other_{name}", f"an earlier call that differs in {words}", differs, "earlier calls")

    def has_same_shapes(case: Case) -> bool:
        return case.after is not None and all(case.problem.shape(t) == case.after.problem.shape(t) for t in "qkv")

    yield Fact("earlier_call", "an earlier call", lambda case: case.after is not None, "earlier calls")
    yield Fact("earlier_call_same_shapes", "an earlier call of the same shapes", has_same_shapes, "earlier calls")
    yield difference("scale", "scale", lambda case: case.problem.effective_scale)
    yield difference("dtype", "dtype", lambda case: case.problem.dtype)
    yield difference("mask", "mask", lambda case: (case.problem.mask, case.problem.causal))
    for tensor, words in TENSOR_NAMES.items():
        yield difference(f"{tensor}_strides", f"{words}'s strides", functools.partial(_strides, tensor=tensor))


# A trigger names the values of these features, and not just that they are in use.
ENUM_FEATURES = ("scores", "softmax", "opset")
_FEATURES = [axis for axis, row in AXES.items() if row.is_feature and axis not in (*ENUM_FEATURES, "and_causal")]

# Where several facts explain a failure equally well, its trigger names the first, so the simplest come first.
_TABLE = [
    *_earlier_call_facts(),
    Fact("captured_values", "the captured values", lambda case: bool(case.problem.data), "values"),
    *map(_feature_fact, _FEATURES),
    Fact("replay", "several steps", lambda case: case.problem.is_replay, "replay"),
    Fact("compares_bits", "a comparison of bits", lambda case: case.problem.same_bits != "none", "same_bits"),
    *_request_facts(),
    Fact("is_causal", "is_causal", _is_causal, "mask"),
    Fact("has_mask", "a mask", _has_mask, "mask"),
    Fact("hides_keys", "a mask or is_causal", lambda case: _has_mask(case) or case.problem.causal, "mask"),
    Fact("no_mask", "no mask", lambda case: not _has_mask(case), "mask"),
    Fact("not_causal", "no is_causal", lambda case: not _is_causal(case), "mask"),
    Fact("bool_mask", "a bool mask", lambda case: _has_mask(case) and case.problem.mask_dtype == "bool", "mask"),
    Fact("additive_mask", "an additive mask", lambda case: case.problem.mask_dtype != "bool", "mask"),
    Fact("row_without_visible_key", "a row with no visible key", _has_row_without_visible_key, "pattern"),
    Fact("mask_has_bias", "a mask that adds to the scores of visible keys", _has_bias, "pattern"),
    Fact("mask_differs_between_heads", "a mask that differs between heads", _mask_differs_between_heads, "pattern"),
    Fact("mask_1d", "a 1-D mask", _any_view("mask", lambda view: view.rank == 1), "mask"),
    Fact("mask_4d", "a 4-D mask", _any_view("mask", lambda view: view.rank == 4), "mask"),
    *(fact for dim, word in enumerate(("batch", "head", "query", "key")) for fact in _mask_dim_facts(dim, word)),
    Fact("is_fenced", "tensors that end where mapped memory ends", lambda case: case.problem.fenced, "fence"),
    Fact("has_dropout", "dropout", lambda case: case.problem.dropout > 0, "dropout"),
    Fact("backward", "a backward", lambda case: bool(case.problem.grads), "gradients"),
    *(_gradient_fact(tensor, f"has_d{tensor}", f"{tensor.upper()}'s gradient") for tensor in "qkv"),
    _gradient_fact("m", "has_dmask", "the mask's gradient"),
    _gradient_fact("s", "has_dsinks", "the sinks' gradient"),
    Fact("no_backward", "no backward", lambda case: not case.problem.grads, "gradients"),
    *(_gradient_fact(tensor, f"no_d{tensor}", f"no gradient of {tensor.upper()}", wanted=False) for tensor in "qkv"),
    Fact("default_scale", "the default scale", lambda case: case.problem.scale is None, "scale"),
    Fact("explicit_scale", "an explicit scale", lambda case: case.problem.scale is not None, "scale"),
    Fact("nonpositive_scale", "scale <= 0", lambda case: case.problem.effective_scale <= 0, "scale"),
    Fact("negative_scale", "scale < 0", lambda case: case.problem.effective_scale < 0, "scale"),
    Fact("gqa", "GQA", lambda case: case.problem.kv_heads != case.problem.heads, "GQA"),
    Fact("no_gqa", "no GQA", lambda case: case.problem.kv_heads == case.problem.heads, "GQA"),
    Fact("v_dim_differs", "Dv != D", lambda case: case.problem.v_dim != case.problem.head_dim, "Dv"),
    Fact("lengths_differ", "Lq != Lk", lambda case: case.problem.q_len != case.problem.kv_len, "lengths"),
    Fact("lengths_equal", "Lq = Lk", lambda case: case.problem.q_len == case.problem.kv_len, "lengths"),
    Fact("fewer_queries_than_keys", "Lq < Lk", lambda case: case.problem.q_len < case.problem.kv_len, "lengths"),
    Fact("more_queries_than_keys", "Lq > Lk", lambda case: case.problem.q_len > case.problem.kv_len, "lengths"),
    Fact("as_many_heads_as_keys", "heads = Lk", lambda case: case.problem.heads == case.problem.kv_len, "heads"),
    *(fact for tensor in TENSORS for fact in _layout_facts(tensor)),
    *_row_stride_facts("v", "k", "v_row_stride"),
    *_row_stride_facts("k", "q", "k_to_q_row_stride"),
    *_row_stride_facts("v", "q", "v_to_q_row_stride"),
    Fact("kv_share_storage", "K and V to share a storage", _kv_share_storage, "layout"),
    Fact("kv_strides_differ", "K and V strides differ", lambda case: _strides(case, "k") != _strides(case, "v")),
    Fact("empty_rows", "a row with no key", _has_empty_rows),
    Fact("hidden_rows", "a row that the mask hides", has_hidden_rows),
    Fact("passes_a_mask", "a mask that reaches the kernel", _passes_a_mask),
    Fact("mask_broadcasts_keys", "a mask with one entry for all keys", _mask_broadcasts_keys),
    Fact("mask_broadcasts_rows", "a mask with one row for all queries", _mask_broadcasts_rows),
    Fact("large_scores", "scores far from 0", _has_large_scores),
    Fact("request_without_keys", "a request with no key", lambda case: any(not row.keys for row in _kernel_rows(case))),
    Fact("rows_overlap", "overlapping rows", _any_view("q k v grad_out", _View.rows_overlap)),
    Fact("backward_of_sliding_rows", "a backward with overlapping rows of Q or K", _has_backward_of_overlapping_rows),
    Fact("query_strides_tie", "two dims of Q with stride 1", _any_view("q", _has_two_unit_strides)),
    Fact("lone_row_on_shared_kv", "one query in the last tile, and shared K and V", _has_one_row_tile_and_shared_kv),
    Fact("unaligned_input", "an unaligned address or stride", _has_unaligned_input),
    Fact("misaligned", "a misaligned tensor", _misaligned_at_kernel("q", "k", "v", "grad_out")),
    Fact("misaligned_forward", "a misaligned input of the forward", _misaligned_at_kernel("q", "k", "v")),
    Fact("misaligned_v", "a misaligned V", lambda case: is_misaligned(case, ("v",))),
    Fact(
        "misaligned_batch_stride",
        "an unaligned batch stride in Q or K",
        _any_view("q k", lambda view: view.shape[0] > 1 and view.is_unaligned(view.strides[0])),
    ),
    Fact("grad_out_strides_differ", "a grad_out with other strides", lambda c: _differ_in_flash(c, "out", "grad_out")),
    Fact("dk_head_stride_differs", "a dK with another head stride", lambda c: _differ_in_flash(c, "k", "dk", (1,))),
    Fact("dv_strides_differ", "dV's strides to differ from dK's", lambda case: _differ_in_flash(case, "dk", "dv")),
]
FACTS = {fact.name: fact for fact in _TABLE}
