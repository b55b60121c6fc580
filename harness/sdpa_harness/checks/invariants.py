"""Invariants about memory: a call reads nothing that it has not written, and so it can be repeated.

Invariants of attention's mathematics. Each changes the inputs in a way whose effect is known without a reference.
"""

import contextlib
import functools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sdpa_cases.operands.tensors import Inputs, stored_once
from sdpa_harness.checks.calls import Subject
from sdpa_harness.devices import read_at_once
from sdpa_harness.oracle.bits import differs, which_are_same
from sdpa_harness.oracle.budget import Expectation, Expected
from sdpa_harness.oracle.compare import compare, index_of_largest, renamed
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.reference import Operands
from sdpa_harness.results.records import Finding

_RETRIES = 4
_JUNK_BYTE = 0x7B  # large and finite in every float dtype


def dirty_allocator(inputs: Inputs) -> None:
    """Free blocks of junk in the sizes that a kernel asks for. An allocator may or may not hand them out next."""
    sizes = [tensor.numel() * tensor.element_size() for tensor in (inputs.q, inputs.q, inputs.k, inputs.v)]
    blocks = [torch.full((size,), _JUNK_BYTE, dtype=torch.uint8, device=inputs.q.device) for size in sizes]
    blocks.clear()


@contextlib.contextmanager
def nan_in_new_tensors() -> Iterator[None]:
    """In deterministic mode torch fills each uninitialised tensor with NaN. Warning only, it keeps the same kernels."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    # The public setter imports Inductor, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])


def changed_in_another_call(subject: Subject, first: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Calls again, and returns the outputs that differ from the first call's."""
    again = subject.call(backward=bool(subject.problem.grads), watched=False)
    kept = which_are_same([(tensor, first[name]) for name, tensor in again.items()])
    return {name: again[name] for name, is_same in zip(again, kept, strict=True) if not is_same}


def repeats(subject: Subject, first: Mapping[str, Tensor], changed: Mapping[str, Tensor]) -> Finding | None:
    """`changed` had NaN in all fresh memory. Gradients may differ, since kernels sum them with atomics."""
    for name in changed:
        if (stale := changed[name].isnan() & ~first[name].isnan()).any():
            index = index_of_largest(stale)
            message = f"{name}{list(index)} comes from uninitialised memory: it is NaN when that is"
            return Finding("stale_memory", message, tensor=name, index=index)
    if "out" not in changed:
        return None
    # A kernel may take another path in deterministic mode, so only plain calls count.
    for _ in range(_RETRIES):
        second = subject.call(backward=False)["out"]  # watched as the first was, which can change MATH's roundings
        if (moved := differs(second, first["out"])).any():
            break
    else:
        return None
    index = index_of_largest(moved)
    message = f"the same call gave out{list(index)} = {float(first['out'][index])!r}, then {float(second[index])!r}"
    return Finding("not_repeatable", message, tensor="out", index=index)


_JUNK_KEY_FACTOR = -16
_JUNK_VALUE = {torch.float16: 2.0**14}
_JUNK_VALUE_OTHERWISE = 2.0**40
_JUNK_TIMES_FLUSH = 1e-20  # A fast exp may give the smallest normal number instead of 0.


def hidden_keys_change_nothing(subject: Subject, operands: Operands, expectation: Expectation) -> Finding | None:
    """Put junk in the keys and values that the middle row cannot see, and judge every row that sees none of them.

    The junk is finite, since 0 times NaN reaches the output even on MATH. The rows are judged by the budget and not bit
    for bit, since a kernel may decide when to rescale for many rows at once.
    """
    problem, inputs = subject.problem, subject.inputs
    if (
        (not problem.causal and problem.mask == "none" and not problem.features)
        or problem.k_overlap
        or problem.v_overlap
    ):
        return None
    stored = [stored_once(inputs.views[name]).shape for name in "kv"]
    shared = tuple(dim for dim in range(3) if any(shape[dim] == 1 for shape in stored))
    if (found := _hidden_from_the_middle_row(operands, expectation, subject.conventions, shared)) is None:
        return None
    junk, expected = found
    with subject.changing("kv") as (k, v):
        in_k, in_v = (junk[tuple(map(slice, each.shape[:3]))].to(each.device) for each in (k, v))
        if subject.conventions.precision:  # The kernel may scale a whole tensor by its largest element.
            k.mul_(torch.where(in_k, -1, 1))
            v.mul_(torch.where(in_v, -1, 1))
        else:
            k.mul_(torch.where(in_k, _JUNK_KEY_FACTOR, 1)).nan_to_num_()
            v.masked_fill_(in_v, _JUNK_VALUE.get(v.dtype, _JUNK_VALUE_OTHERWISE))
        out = subject.forward()
    finding = expectation.memo.answer(("hidden_keys", shared), [out], lambda: compare("out", out, expected).finding)
    return finding and renamed(finding, "hidden_keys", "with other values in hidden keys")


@functools.lru_cache(maxsize=2)  # The checks of one problem follow each other.
def _hidden_from_the_middle_row(
    operands: Operands, expectation: Expectation, conventions: Conventions, shared: tuple[int, ...]
) -> tuple[Tensor, Expected] | None:
    """Returns those keys, and what the rows that see none must give. Along `shared` dims, keys share memory."""
    middle = (operands.problem.q_len - 1) // 2
    junk = operands.hidden(slice(middle, middle + 1), conventions).all(2).mT
    for dim in shared:
        junk = junk.all(dim, keepdim=True).expand_as(junk)
    by_score = junk.mT.unsqueeze(2)
    sees_junk = [(by_score & ~operands.hidden(rows, conventions)).any(-1, True) for rows in operands.row_blocks()]
    judged = ~torch.cat(sees_junk, dim=-2).flatten(1, 2) & expectation.ordinary_rows
    if not junk.any() & judged.any():
        return None
    expected = expectation.tensors["out"]
    return junk, replace(expected, slack=(expected.slack + _JUNK_TIMES_FLUSH).masked_fill(~judged, math.inf))


class NanTrial(NamedTuple):
    tensor: str
    position: tuple[int, ...]
    stored: tuple[int, ...]  # The position is here in memory, where dims are expanded.
    element: tuple[int, ...]
    found: Tensor  # This element of the output has to be NaN.


def nan_trials(subject: Subject, expectation: Expectation) -> Iterator[NanTrial]:
    """Put one NaN in the last row's query, and then in its heaviest key or value, which take turns by problem."""
    problem = subject.problem
    if subject.conventions.precision or problem.dropout or not (last := _last_ordinary_row(expectation)):
        return  # An integer format has no NaN, and dropout may drop it.
    item, head, row, top_key = last
    index = (item, head, row, 0)
    key = (item, head // (problem.heads // problem.kv_heads), top_key, 0)
    turn = zlib.crc32(f"{problem.dtype}{problem.score_shape}{problem.head_dim}{problem.seed}".encode())
    scores_matter = problem.effective_scale != 0 and problem.kv_len > 1 and problem.head_dim
    places = {"q": index, "kv"[turn % 2]: key} if scores_matter else {"v": key}
    for name, position in places.items():
        if name != "q" and "fp8_cache" in problem.features:
            continue  # Conversions that shift bits, as Triton's interpreter does, read fp8's NaN as 480.
        with subject.changing(name) as (tensor,):
            stored = tuple(min(at, size - 1) for at, size in zip(position, tensor.shape, strict=True))
            tensor[stored].fill_(math.nan)  # An assignment would make the host wait for a GPU.
            out = subject.forward()
        yield NanTrial(name, position, stored, index, out[index])


def nan_reaches_the_output(trials: Sequence[NanTrial]) -> Finding | None:
    elements = read_at_once(*(trial.found for trial in trials)) if trials else []
    for (name, position, stored, index, _), found in zip(trials, elements, strict=True):
        if not math.isnan(found):
            message = f"with NaN in {name}{list(position)}, out{list(index)} is {found:g}, not NaN"
            return Finding("nan_lost", message, tensor="out", index=index, nan_in=(name, stored))
    return None


@functools.lru_cache(maxsize=2)
def _last_ordinary_row(expectation: Expectation) -> tuple[int, ...]:
    """Returns its item, head, row and heaviest key, or nothing if there is no such row."""
    keys = expectation.top_keys.masked_fill(~expectation.ordinary_rows, -1).cpu()
    if not (rows := (keys >= 0).nonzero()[-1:, :3].tolist()):
        return ()
    return (*rows[0], int(keys[tuple(rows[0])]))


def weights_sum_to_one(subject: Subject, expectation: Expectation) -> Finding | None:
    if subject.problem.dropout:
        return None
    with subject.changing("v") as (v,):
        v.fill_(1)
        out = subject.forward()
    expected = expectation.tensors["weights_sum"]
    finding = expectation.memo.answer("weights_sum", [out], lambda: compare("out", out, expected).finding)
    return finding and renamed(finding, "weights_sum", "with V = 1, which gives the sum of a row's weights")


def dv_sums_to_grad_out(outputs: Mapping[str, Tensor], expectation: Expectation) -> Finding | None:
    if "dv" not in outputs:
        return None
    expected = expectation.tensors["dv_sum"]
    total = outputs["dv"].to(expected.value.device).sum(-2, keepdim=True, dtype=torch.float64)
    if not (finding := compare("dv", total, expected).finding) or not total.isfinite().all():
        return None  # The comparison of dV has judged an overflow.
    return renamed(finding, "dv_sum", "summed over the keys, which gives the sum of grad_out")
