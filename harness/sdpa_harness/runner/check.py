"""One check, from its case to its result, inside a worker."""

import contextlib
import math
import traceback
from collections.abc import Callable
from dataclasses import replace

import torch

from sdpa_cases import CaseError
from sdpa_cases.values import torch_dtype
from sdpa_harness.backends.base import Answer, Backend, Declined, SdpaBackend
from sdpa_harness.backends.switches import restore_switches
from sdpa_harness.devices import device_fault, is_out_of_memory, why_not_held
from sdpa_harness.errors import HarnessError, one_line
from sdpa_harness.guards.calls import Guard
from sdpa_harness.oracle import empty, huge, memory
from sdpa_harness.oracle.compare import renamed
from sdpa_harness.oracle.fingerprints import output_fingerprint
from sdpa_harness.results.records import Finding, Result, Status, outside_a_kernel
from sdpa_harness.runner import capacity
from sdpa_harness.runner.calls import Caller, KernelRaised, Malformed, ProcessSpoilt, ignoring_exceptions
from sdpa_harness.runner.examination import examine, examine_forward, wrong_kernel
from sdpa_harness.runner.loading import load_backend, load_guard
from sdpa_harness.runner.messages import Check, MoreTime
from sdpa_harness.runner.model_check import run_model_check
from sdpa_harness.runner.replay import replay


def run_check(check: Check, device: torch.device, notify: Callable[[object], None] = lambda _: None) -> Result:
    """`notify` hears when the kernel starts and returns, since only that time counts toward the timeout."""
    try:
        return _apart_from_nan(_run(check, device, notify), check, device, notify)
    except KernelRaised as raised:
        return _raised(check, raised, device)
    except Exception as error:
        if is_out_of_memory(error):
            return check.result(status="out_of_memory", reason=one_line(error))
        fault = device_fault(device)  # from work that a kernel left running, for instance
        if isinstance(error, HarnessError | CaseError) and not fault:
            raise
        _log(error)
        what = f"{device} became unusable ({fault})" if fault else f"the harness raised {one_line(error)}"
        return check.result(status="crash" if fault else "error", findings=[outside_a_kernel(what)])


def _apart_from_nan(result: Result, check: Check, device: torch.device, notify: Callable[[object], None]) -> Result:
    """Some kernels tolerate only finite junk in unused slots, which is a lesser fault."""
    if result.status == "fail" and (problem := check.case.problem).unused == "nan":
        finite = replace(check, case=replace(check.case, problem=replace(problem, unused="junk")))
        if _run(finite, device, notify).status == "pass":
            result.findings = [renamed(each, "unused_nan", "it is right with finite junk") for each in result.findings]
    return result


def _run(check: Check, device: torch.device, notify: Callable[[object], None]) -> Result:
    backend = load_backend(check.backend)
    guard = load_guard(check.guard) if check.guard else None
    if reason := backend.why_unavailable(device) or why_not_held(torch_dtype(check.case.problem.dtype), device):
        return check.result(status="unsupported", reason=reason)
    restore_switches(backend.support.conventions.precision)
    if check.case.problem.model != "none" and isinstance(backend, SdpaBackend):
        return run_model_check(check, backend, guard, device, notify)
    huge_calls = [call for call in check.case.calls() if call.problem.huge]
    for call in huge_calls:
        if reason := capacity.why_it_cannot_fit(call, device, unfused=backend.is_unfused(call, device)):
            return check.result(status="out_of_memory", reason=reason)
    if huge_calls:
        notify(MoreTime(backend.time_factor * max(capacity.time_factor(call, device) for call in huge_calls)))
    with capacity.refusing_overcommit(device) if huge_calls else contextlib.nullcontext():
        return _call_and_judge(check, backend, guard, device, notify)


def _call_and_judge(
    check: Check, backend: Backend, guard: Guard | None, device: torch.device, notify: Callable[[object], None]
) -> Result:
    for earlier in check.case.calls()[:-1]:
        with ignoring_exceptions(device):  # only its effect on this call is judged here
            Caller(earlier, backend, guard, device, notify).answer()

    if guard and (check.case.problem.requests or check.case.problem.is_replay):
        return check.result(status="unsupported", reason="a guard wraps one SDPA call, not requests or a replay")
    if check.case.problem.is_replay:
        replayed = replay(check.case, backend, device, notify)
        result = _concluded(check, replayed.answer, replayed.findings, replayed.ratio)
        result.replay = replayed.how if result.status != "unsupported" else None
        return result
    caller = Caller(check.case, backend, guard, device, notify)
    if caller.problem.huge:
        return _run_huge(check, caller, backend, device)
    watch = memory.InputWatch(caller.inputs, caller.originals)
    memory.dirty_allocator(caller.inputs)
    try:
        answer = caller.answer()
    except KernelRaised as raised:
        if not raised.ends_the_process(device):
            raised.findings = watch.findings() + examine_forward(caller, raised.answer, device)
        raise
    if "out" not in answer.outputs:
        return check.result(status="unsupported", reason=answer.declined)
    if caller.problem.invalid != "none":
        findings = [
            Finding("accepted_invalid", f"answered the invalid call {caller.problem.invalid}, and should raise")
        ]
        return check.result(status="fail", findings=findings, kernel=answer.kernel)
    if caller.problem.is_empty:
        outputs, findings = caller.well_formed(answer)
        findings += watch.findings() + empty.examine(outputs, backend.support.conventions.empty_rows)
        if backend.forced_kernel not in (None, "math"):  # in all releases alike, or an upgrade would lose support
            answer.declined = "torch may answer an empty call without running this kernel"
        return _concluded(check, answer, findings)

    findings, verdict = examine(caller, backend, answer, watch.findings(), device)
    if verdict is None:
        return _concluded(check, answer, findings)
    result = _concluded(check, answer, findings, verdict.ratio, verdict.padding_rows)
    if result.status == "pass":
        out = answer.outputs["out"]
        result.fingerprint = verdict.expectation.memo.answer("fingerprint", [out], lambda: output_fingerprint(out))
    return result


def _concluded(
    check: Check, answer: Answer, findings: list[Finding], ratio: float = math.inf, padding_rows: str | None = None
) -> Result:
    if answer.declined and not findings:  # a wrong forward still fails when only the backward is declined
        return check.result(status="unsupported", reason=answer.declined)
    return check.result(
        status="fail" if findings else "pass",
        findings=findings,
        kernel=answer.kernel,
        ratio=float(f"{ratio:.4g}") if math.isfinite(ratio) else None,
        padding_rows=padding_rows,
    )


def _run_huge(check: Check, caller: Caller, backend: Backend, device: torch.device) -> Result:
    answer = caller.answer()
    if "out" not in answer.outputs:
        return check.result(status="unsupported", reason=answer.declined)
    outputs, findings = caller.well_formed(answer)
    answer.outputs.clear()
    if findings := findings + wrong_kernel(backend, answer):
        return _concluded(check, answer, findings)
    examiner = huge.Examiner(check.case, caller.subject(), device)
    try:
        findings = examiner.examine(outputs)
    except Malformed as later:
        findings = [renamed(later.finding, later.finding.kind, "in a later call")]
    except Declined as refusal:
        answer.declined = str(refusal)
    return _concluded(check, answer, findings, examiner.ratio)


def _raised(check: Check, raised: KernelRaised, device: torch.device) -> Result:
    error, answer, earlier = raised.error, raised.answer, raised.findings

    def result(status: Status, *last: Finding) -> Result:
        return check.result(status=status, findings=[*last, *earlier], kernel=answer.kernel)

    if isinstance(error, ProcessSpoilt):
        return result("fail", Finding("process_state", str(error)))
    if is_out_of_memory(error):
        return result("fail") if earlier else check.result(status="out_of_memory", reason=one_line(error))
    _log(error)
    if fault := device_fault(device):  # Which call raises it first is luck, so the device's own words are given.
        return result("crash", Finding("crash", f"left {device} unusable: {fault}"))
    if check.case.problem.invalid != "none":
        return result("fail" if earlier else "pass")
    part = "backward" if answer.outputs and check.case.problem.grads else "forward"
    return result("error", Finding("exception", f"the {part} raised {one_line(error)}"))


def _log(error: BaseException) -> None:
    with contextlib.suppress(Exception):  # Printing runs the exception's own code.
        traceback.print_exception(error, limit=-6)
