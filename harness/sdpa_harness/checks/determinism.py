"""Answers a case's axis `same_bits`: whether the backward is deterministic, and whether the kernel is batch invariant.

Correct kernels need be neither, so other bits are a finding only where the kernel has promised the same ones.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from sdpa_cases import masks
from sdpa_cases.case import changed
from sdpa_cases.problem import Problem
from sdpa_harness.backends import CallResult, Declined
from sdpa_harness.backends.process_state import deterministic_mode
from sdpa_harness.checks.calls import Caller, MalformedOutput, Progress, ignoring_exceptions
from sdpa_harness.checks.first_call import FirstCall
from sdpa_harness.oracle.bits import differs, index_of_largest
from sdpa_harness.oracle.compare import in_context
from sdpa_harness.results.records import Finding, Kind

_BACKWARDS = 4
_DECODED_TOKENS = 4  # One token's few elements might round to the same bits by chance.
_HOW = {"batch": "alone than in its batch", "padded": "without its padding", "decode": "in decode than in prefill"}


class Part(NamedTuple):
    """Some queries of one request, which see none but its first keys."""

    item: int
    first_row: int
    rows: int
    keys: int


def parts_of(problem: Problem) -> Iterator[Part]:
    """Yields the parts that must get the same bits in calls of their own."""
    item = problem.batch - 1 if problem.same_bits == "batch" else 0
    rows, keys = problem.query_lengths[item], problem.key_lengths[item]
    if problem.same_bits == "decode":
        yield from (Part(item, row, 1, row + 1) for row in range(max(0, rows - _DECODED_TOKENS), rows))
    elif problem.same_bits == "batch" or problem.is_packed:
        yield Part(item, 0, rows, keys)
    elif problem.causal:  # The last quarter of the tokens stands for padding.
        yield Part(item, 0, 3 * rows // 4, 3 * keys // 4)
    else:
        yield Part(item, 0, rows, int(masks.visible_keys(problem).reshape(-1, keys)[0].sum()))


def check_same_bits(call: FirstCall, progress: Progress) -> None:
    """Leaves the answer open if the kernel declines one of the calls, or raises, as it may in strict mode."""
    support, kind = call.caller.setup.backend.support, call.problem.same_bits
    with ignoring_exceptions(), contextlib.suppress(Declined), _reporting_malformed_outputs(progress):
        if kind == "backward":
            first, *later = (_strict_call(call.caller) for _ in range(_BACKWARDS))
            if not call.verdict.findings:  # Strict mode may take another code path.
                wrong = call.oracle.judge_once(first, call.caller.conventions).findings
                progress.findings += [in_context(each, "in strict deterministic mode") for each in wrong]
            pairs = [(name, first[name], each[name]) for each in later for name in first]
            finding = _first_difference(pairs, "not_deterministic", "from call to call in strict deterministic mode")
            is_promised = support.deterministic
        else:
            finding, is_promised = _together_and_apart(call.caller), support.batch_invariant
            # Rounding the output to half precision hides most changes in the order of the sums.
            if not finding and call.problem.dtype in ("fp16", "bf16"):
                with call.caller.changing("kv") as (k, v):
                    cancel_in_pairs(k, v, next(parts_of(call.problem)).keys)
                    finding = _together_and_apart(call.caller)
                finding = finding and in_context(finding, "with values that cancel in pairs")
        progress.details["same_bits"] = finding is None
        if finding and is_promised:
            progress.findings.append(finding)


@contextlib.contextmanager
def _reporting_malformed_outputs(progress: Progress) -> Iterator[None]:
    try:
        yield
    except MalformedOutput as later:
        progress.findings.append(later.finding)


def _strict_call(caller: Caller) -> dict[str, Tensor]:
    with deterministic_mode(strict=True):
        result = caller.call(CallResult(records_kernel=False))
    if result.declined:
        raise Declined(result.declined)
    outputs, malformed = caller.split_valid_outputs(result)
    if malformed:
        raise MalformedOutput(malformed[0])
    return outputs


def cancel_in_pairs(k: Tensor, v: Tensor, keys: int) -> None:
    """Gives each key a twin with the opposite value. The output is then only the rounding of its sums."""
    half = keys // 2
    k[:, :, half : 2 * half] = k[:, :, :half].flip(2)
    v[:, :, :half] *= 1024  # This keeps the output above fp16's underflow.
    v[:, :, half : 2 * half] = -v[:, :, :half].flip(2)
    v[:, :, 2 * half :] = 0


def _together_and_apart(caller: Caller) -> Finding | None:
    whole = caller.forward()
    pairs = [("out", _rows_of(whole, part), _on_its_own(caller, part)) for part in parts_of(caller.problem)]
    return _first_difference(pairs, "not_batch_invariant", _HOW[caller.problem.same_bits])


def _rows_of(tensor: Tensor, part: Part) -> Tensor:
    return tensor[part.item : part.item + 1, :, part.first_row : part.first_row + part.rows]


def _on_its_own(whole: Caller, part: Part) -> Tensor:
    """Returns the output of a call that has nothing but the part."""
    setup, problem = whole.setup, whole.problem
    axes: dict[str, Any] = {"batch": 1, "q_len": part.rows, "kv_len": part.keys, "mask": "none", "same_bits": "none"}
    if problem.is_packed:
        axes |= {"requests": f"{part.rows}x{part.keys}", "host_excess": 0, "pad_tokens": 0}
    elif problem.same_bits == "decode" and whole.conventions.causal == "top_left":
        axes["causal"] = False
    case = changed(setup.case, **axes)
    if not case or setup.backend.support.first_unsupported_in(case):
        raise Declined
    caller = Caller(setup.on(case))
    with caller.changing("qkv") as (q, k, v):
        q.copy_(_rows_of(whole.inputs.views["q"], part)[tuple(map(slice, q.shape))])
        for cache, name in ((k, "k"), (v, "v")):
            cache.copy_(whole.inputs.views[name][part.item :][tuple(map(slice, cache.shape))])
        return caller.forward()


def _first_difference(pairs: list[tuple[str, Tensor, Tensor]], kind: Kind, how: str) -> Finding | None:
    for name, one, other in pairs:
        if (differing := differs(one, other)).any():
            at = index_of_largest(differing)
            message = f"{name} has other bits {how}, such as {float(other[at])!r} for {float(one[at])!r}"
            return Finding(kind, message, tensor=name)
    return None
