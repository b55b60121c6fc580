"""Runs one check (a test case on one attention backend) with the function for its kind, and makes the Result."""

import contextlib
import traceback
from collections.abc import Callable
from dataclasses import replace

import torch

from sdpa_cases import Case, CaseError
from sdpa_cases.values import torch_dtype
from sdpa_harness.checks.calls import Caller, KernelRaised, ProcessCorrupted, Progress, Setup, ignoring_exceptions
from sdpa_harness.checks.dense import check_dense, check_empty, check_invalid
from sdpa_harness.checks.huge import check_huge, room_for_huge_calls, why_it_cannot_fit
from sdpa_harness.checks.idle import WatchedGuard
from sdpa_harness.checks.model import check_model
from sdpa_harness.checks.replay import check_replay
from sdpa_harness.devices import device_fault, is_out_of_memory, why_dtype_unsupported
from sdpa_harness.errors import HarnessError, one_line
from sdpa_harness.libraries import triton_interpreter
from sdpa_harness.oracle.compare import in_context
from sdpa_harness.origins import origin_of
from sdpa_harness.results.records import EXECUTED, Finding, Result, Status, outside_kernel_finding, round_for_storage


def run_check(setup: Setup) -> Result:
    try:
        launches = triton_interpreter.launches
        result = _run(setup)
        if triton_interpreter.launches > launches and result.status in EXECUTED:
            result.kernel = result.kernel or "triton-interpreter"
        return result
    except Exception as error:
        if is_out_of_memory(error):
            return setup.check.result(status="out_of_memory", reason=one_line(error))
        fault = device_fault(setup.device)  # Work that a kernel left running can fault the device.
        if isinstance(error, HarnessError | CaseError) and not fault:
            raise
        _log(error)
        what = f"{setup.device} became unusable ({fault})" if fault else f"the harness raised {one_line(error)}"
        return setup.check.result(status="crash" if fault else "error", findings=[outside_kernel_finding(what)])


def _run(setup: Setup) -> Result:
    if reason := _why_unsupported(setup):
        return setup.check.result(status="unsupported", reason=reason)
    if reason := why_it_cannot_fit(setup):
        return setup.check.result(status="out_of_memory", reason=reason)
    check_case, progress = _function_for_kind(setup), Progress()
    if check_case is not check_model and setup.guard and origin_of(setup.check.key.guard or "").is_users_code:
        setup = replace(setup, guard=WatchedGuard(setup.guard))
    try:
        with room_for_huge_calls(setup):
            for earlier in setup.case.calls()[:-1]:
                with ignoring_exceptions():  # An earlier call is judged only by its effect on the last call.
                    if not any(setup.backend.support.unsupported_layouts(earlier)):
                        Caller(setup.on(earlier)).call()
            check_case(setup, progress)
    except KernelRaised as raised:
        failed = _result_of_exception(setup, raised, progress.findings)
        failed.idle = _is_idle(setup, progress)
        return failed

    result, findings, ratio = progress.result, progress.findings, round_for_storage(progress.ratio)
    if result.declined and not findings:  # A wrong forward still fails when only the backward is declined.
        return setup.check.result(status="unsupported", reason=result.declined)
    status = "pass"
    if findings:
        status = "error" if all(each.kind == "exception" for each in findings) else "fail"
    if status == "fail" and setup.case.axis("unused") == "nan":
        # A kernel that passes with finite garbage in unused slots multiplies them by zero, a less severe fault.
        with_garbage = Case.of(**setup.case.axes() | {"unused": "junk"})
        if _run(setup.on(with_garbage)).status == "pass":
            findings = [in_context(each, "it is right with finite garbage", "unused_nan") for each in findings]
    details = progress.details | {"idle": _is_idle(setup, progress)}
    return setup.check.result(status=status, findings=findings, kernel=result.kernel, ratio=ratio, **details)


def _is_idle(setup: Setup, progress: Progress) -> bool:
    return setup.guard.is_idle if isinstance(setup.guard, WatchedGuard) else progress.details.get("idle", False)


def _function_for_kind(setup: Setup) -> Callable[[Setup, Progress], None]:
    problem = setup.case.problem
    if problem.is_model:
        return check_model
    if problem.is_replay:
        return check_replay
    if problem.huge:
        return check_huge
    if problem.invalid != "none":
        return check_invalid
    return check_empty if problem.is_empty else check_dense


def _why_unsupported(setup: Setup) -> str | None:
    problem, device = setup.case.problem, setup.device
    reason = setup.backend.why_unavailable(device) or why_dtype_unsupported(torch_dtype(problem.dtype), device)
    if not reason and "fp8_cache" in problem.features:
        reason = why_dtype_unsupported(torch.float8_e4m3fn, device)
    if not reason and problem.is_model and setup.backend.is_packed:
        reason = "takes packed requests, and a model calls SDPA"
    if not reason and setup.guard and not problem.can_be_guarded:
        reason = "a guard wraps one SDPA call, not requests, a replay or a comparison of bits"
    if not reason and (layout := next(setup.backend.support.unsupported_layouts(setup.case), None)):
        reason = f"declares no support for {layout.what}"
    return reason


def _result_of_exception(setup: Setup, raised: KernelRaised, earlier: list[Finding]) -> Result:
    error, kernel = raised.error, raised.result.kernel

    def failure(status: Status, finding: Finding) -> Result:
        if raised.in_inference or raised.call != setup.case:
            finding.in_inference, finding.call, finding.kernel = raised.in_inference, raised.call.id, kernel
        return setup.check.result(status=status, findings=[finding, *earlier], kernel=kernel)

    if isinstance(error, ProcessCorrupted):
        return failure("fail", Finding("process_state", str(error)))
    if is_out_of_memory(error):
        if any(each.kind != "exception" for each in earlier):
            return setup.check.result(status="fail", findings=earlier, kernel=kernel)
        return setup.check.result(status="out_of_memory", reason=one_line(error))
    _log(error)
    if fault := device_fault(setup.device):  # Which call notices a fault varies, so report the device's own error.
        return failure("crash", Finding.of_error("crash", f"left {setup.device} unusable: ", fault))
    part = "backward" if raised.result.outputs and setup.case.problem.grads else "forward"
    return failure("error", Finding.of_exception(part, error))


def _log(error: BaseException) -> None:
    with contextlib.suppress(Exception):  # Printing runs the exception's own code.
        traceback.print_exception(error, limit=-6)
