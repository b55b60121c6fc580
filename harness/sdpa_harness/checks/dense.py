"""Checks one attention call against the float64 reference, and then tests the invariants, such as repeatability.

One step of packed requests (a serving batch of variable lengths) is such a call too. Empty and invalid calls compute
no attention, and have simpler checks. A guard is a workaround that wraps the backend.
"""

import contextlib
import functools
from collections.abc import Hashable
from typing import NamedTuple

import torch

from sdpa_cases.problem import Problem
from sdpa_harness import guards
from sdpa_harness.backends import CallResult
from sdpa_harness.backends.process_state import GARBAGE_BYTE, garbage_in_new_memory
from sdpa_harness.checks.calls import Caller, KernelRaised, Progress, Setup
from sdpa_harness.checks.determinism import check_same_bits
from sdpa_harness.checks.first_call import FirstCall
from sdpa_harness.checks.invariants import check_invariants, inference
from sdpa_harness.devices import is_out_of_memory
from sdpa_harness.guard_specs import only_avoids_kernels
from sdpa_harness.oracle.bits import index_of_largest
from sdpa_harness.oracle.compare import Oracle, Verdict, format_number
from sdpa_harness.oracle.fingerprints import digest_of, output_fingerprint
from sdpa_harness.results.records import CheckKey, Finding, Kind


def check_dense(setup: Setup, progress: Progress) -> None:
    caller, result = Caller(setup), progress.result
    _leave_garbage_in_allocator(caller)
    may_keep_scratch = not (setup.backend.name or caller.problem.needs_much_memory)
    garbage = garbage_in_new_memory() if may_keep_scratch else contextlib.nullcontext()
    with progress.on_exception(lambda: _judge_forward(caller, result)), garbage:
        writes = caller.first_call(progress)
    if "out" not in result.outputs:  # A kernel without a backward may still accept the call in inference.
        progress.findings += inference(FirstCall(caller, result, {}))
        return
    outputs, is_intact = caller.inspect(progress, writes)
    if "out" not in outputs:
        return

    call, key = FirstCall(caller, result, outputs), setup.check.key
    signature = None if progress.findings or result.declined else _signature(setup, result)
    duplicate = find_duplicate(call, signature)
    if duplicate:
        call.oracle, call.verdict = duplicate.oracle, duplicate.verdict
        if caller.problem.grads and (key.backend, key.guard) not in duplicate.in_inference:
            progress.findings += inference(call)
    else:
        if not caller.problem.dropout:  # The reference for dropout needs further calls, which `fair_dropout` makes.
            progress.findings += call.verdict.findings
        if is_intact:  # Otherwise further calls would show only the consequences.
            check_invariants(call, progress.findings)
            if caller.problem.same_bits != "none" and call.out_is_right and not result.declined:
                check_same_bits(call, progress)

    if call.has_verdict:
        progress.ratio, progress.details["padding_rows"] = call.verdict.ratio, call.verdict.padding_rows
    if not (progress.findings or result.declined):
        checksums = functools.partial(_checksums, outputs["out"])
        progress.details |= call.oracle.memo.get(("checksums", call.verdict), [], checksums)
        if signature:
            passed = _PassedCheck(key, call.oracle, call.verdict, set())
            passed = _passed_checks(caller.problem, setup.device).setdefault(signature, passed)
            passed.in_inference.add((key.backend, key.guard))


def _checksums(out: torch.Tensor) -> dict[str, int]:
    on_host = out.cpu()
    return {"fingerprint": output_fingerprint(on_host), "digest": digest_of(on_host)}


def _leave_garbage_in_allocator(caller: Caller) -> None:
    """Frees blocks of garbage in the sizes that a kernel asks for. An allocator may or may not hand them out next."""
    q, k, v = caller.inputs.q, caller.inputs.k, caller.inputs.v
    blocks = [torch.full((each.nbytes,), GARBAGE_BYTE, dtype=torch.uint8, device=q.device) for each in (q, q, k, v)]
    blocks.clear()


def _judge_forward(caller: Caller, result: CallResult) -> list[Finding]:
    """Judges the output of a call whose backward raised, or a known issue in the backward would hide a wrong output."""
    if "out" not in result.outputs or caller.problem.dropout:
        return []
    outputs, malformed = caller.split_valid_outputs(CallResult({"out": result.outputs["out"]}))
    return malformed or FirstCall(caller, result, outputs).verdict.findings


class _PassedCheck(NamedTuple):
    key: CheckKey
    oracle: Oracle  # With dropout, the oracle knows which weights were kept.
    verdict: Verdict
    # Without gradients torch may choose another kernel, so only these backends and guards have passed in inference.
    in_inference: set[tuple[str, str | None]]


@functools.lru_cache(maxsize=1)  # The checks of one problem run consecutively.
def _passed_checks(problem: Problem, device: torch.device) -> dict[Hashable, _PassedCheck]:
    return {}


def find_duplicate(call: FirstCall, signature: Hashable) -> _PassedCheck | None:
    """Returns a passed check that made the same call of one of torch's kernels, and got the same bits.

    The invariants would then repeat that check's calls too, so they are skipped. The backend `default` duplicates
    the kernel that torch chooses, and the guard `contiguous-qkv` turns many layouts into the same call.
    """
    setup = call.caller.setup
    passed = _passed_checks(call.problem, setup.device).get(signature)
    if not passed or passed.key == setup.check.key:  # A check is run again to see whether it is flaky.
        return None
    return passed if passed.oracle.judge_once(call.outputs, call.caller.conventions) is passed.verdict else None


def _signature(setup: Setup, result: CallResult) -> Hashable | None:
    """Returns a key shared by checks whose invariants would make the same calls, or None if they must always run."""
    case, guard = setup.case, setup.check.key.guard
    # A user's guard may do anything, and a search for races or for the effect of an earlier call needs every call.
    if not setup.backend.is_plain_sdpa or guard not in (None, *guards.BUILT_IN) or setup.repeat or case.after:
        return None
    if not (result.kernel and result.arguments) or case.problem.same_bits != "none":
        return None
    placements = case.placements()
    # The invariants write other values where a tensor is expanded, or shares its memory.
    aliasing = tuple((placements[name].shared, *(not stride for stride in placements[name].strides)) for name in "qkv")
    wrapper = None if guard and only_avoids_kernels(guard) else guard
    return result.kernel, result.arguments, placements.get("grad_out"), aliasing, wrapper


def check_empty(setup: Setup, progress: Progress) -> None:
    """A call with no batch, queries or keys must give zeros. torch may answer it before it chooses a kernel."""
    caller, result, backend = Caller(setup), progress.result, setup.backend
    writes = caller.first_call(progress)
    if "out" not in result.outputs:
        return
    outputs, malformed = caller.split_valid_outputs(result)
    progress.findings += malformed + result.findings + writes
    if backend.forced_kernel not in (None, "math"):  # In every release, so that no upgrade seems to lose support.
        result.declined = "torch may answer an empty call without running this kernel"
    for name, found in outputs.items():
        if (found != 0).any() and (name != "out" or backend.support.conventions.empty_rows == "zeros"):
            index = index_of_largest(found != 0)
            kind: Kind = "mismatch" if found[index].isfinite() else "nonfinite"
            message = f"{name}{list(index)} is {format_number(float(found[index]))}; expected 0"
            progress.findings.append(Finding(kind, message, name, index))


def check_invalid(setup: Setup, progress: Progress) -> None:
    """An invalid call must raise, and leave its inputs alone."""
    caller, result = Caller(setup), progress.result
    try:
        writes = caller.first_call(progress)
    except KernelRaised as raised:
        if raised.is_fatal or is_out_of_memory(raised.error):
            raise
        return
    if "out" in result.outputs:
        message = f"it accepted the invalid call {caller.problem.invalid}, and should raise"
        progress.findings += [*result.findings, *writes, Finding("accepted_invalid", message)]
