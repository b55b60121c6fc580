"""The one path of every check: build the inputs, watch them, call the kernel, judge its outputs, and conclude."""

import contextlib
import traceback
from dataclasses import replace

import torch

from sdpa_cases import CaseError
from sdpa_cases.kinds.model import ModelProblem
from sdpa_cases.kinds.packed import PackedProblem
from sdpa_cases.operands.values import torch_dtype
from sdpa_harness.backends.base import Declined, SdpaBackend
from sdpa_harness.checks import huge
from sdpa_harness.checks.calls import Caller, KernelRaised, Malformed, ProcessSpoilt, Setup
from sdpa_harness.checks.dense import Dense
from sdpa_harness.checks.huge import Huge
from sdpa_harness.checks.model import Model
from sdpa_harness.checks.procedure import Procedure
from sdpa_harness.checks.replay import Replay
from sdpa_harness.checks.unusual import Empty, Invalid
from sdpa_harness.devices import device_fault, is_out_of_memory, why_not_held
from sdpa_harness.errors import HarnessError, one_line
from sdpa_harness.oracle.compare import renamed
from sdpa_harness.results.records import Finding, Result, Status, outside_a_kernel, stored_figure


def procedure_for(setup: Setup) -> Procedure:
    problem = setup.case.problem
    kinds: dict[type[Procedure], bool] = {
        Model: isinstance(problem, ModelProblem) and isinstance(setup.backend, SdpaBackend),
        Replay: problem.is_replay,
        Huge: problem.huge,
        Invalid: problem.invalid != "none",
        Empty: problem.is_empty,
    }
    return next((kind for kind, applies in kinds.items() if applies), Dense)(setup)


def run_check(setup: Setup) -> Result:
    try:
        return _run(setup)
    except Exception as error:
        if is_out_of_memory(error):
            return setup.check.result(status="out_of_memory", reason=one_line(error))
        fault = device_fault(setup.device)  # Work that a kernel left running can cause one.
        if isinstance(error, HarnessError | CaseError) and not fault:
            raise
        _log(error)
        what = f"{setup.device} became unusable ({fault})" if fault else f"the harness raised {one_line(error)}"
        return setup.check.result(status="crash" if fault else "error", findings=[outside_a_kernel(what)])


def _run(setup: Setup) -> Result:
    check, problem, device = setup.check, setup.case.problem, setup.device
    dtypes = [torch_dtype(problem.dtype), *[torch.float8_e4m3fn] * ("fp8_cache" in problem.features)]
    not_held = (why_not_held(dtype, device) for dtype in dtypes)
    if reason := setup.backend.why_unavailable(device) or next(filter(None, not_held), None):
        return check.result(status="unsupported", reason=reason)
    if setup.guard and not problem.can_be_guarded:
        return check.result(status="unsupported", reason="a guard wraps one SDPA call, not requests or a replay")
    if reason := huge.why_it_cannot_fit(setup):
        return check.result(status="out_of_memory", reason=reason)
    procedure = procedure_for(setup)
    try:
        with huge.room_for_huge_calls(setup):
            for earlier in setup.case.calls()[:-1]:
                _make_earlier_call(setup.on(earlier))
            for _ in procedure.build():
                _call_and_judge(procedure)
    except KernelRaised as raised:
        return _conclude_from_exception(procedure, raised)
    return _apart_from_nan(_conclude(procedure), setup)


def _make_earlier_call(setup: Setup) -> None:
    """Only its effect on the check's own call is judged, unless it leaves no process to make that call in."""
    try:
        Caller(setup).answer()
    except KernelRaised as raised:
        if raised.ends_the_process(setup.device):
            raised.call = setup.case
            raise


def _call_and_judge(procedure: Procedure) -> None:
    watch, answer = procedure.watch(), procedure.answer
    try:
        procedure.call()
    except KernelRaised as raised:
        if not raised.ends_the_process(procedure.setup.device):
            _note(procedure, watch(), procedure.judge_forward())
        raise
    if procedure.was_declined:
        _note(procedure, procedure.inference())  # A kernel without a backward may take that.
        return
    malformed, damage = procedure.check_forms(), watch()
    _note(procedure, malformed, answer.findings, damage, procedure.right_kernel())
    can_go_on = not (malformed or damage)  # Otherwise further calls would show only the consequences.
    invariants = (
        *(procedure.repeatable, procedure.fair_dropout, procedure.no_shared_state, procedure.no_races),
        *(procedure.dv_sum, procedure.weights_sum, procedure.hidden_keys, procedure.nan_propagates),
    )
    try:
        _note(procedure, procedure.judge())
        for invariant in invariants:
            if can_go_on and procedure.is_worth_calling_again:
                _note(procedure, invariant())
    except Malformed as later:
        _note(procedure, renamed(later.finding, later.finding.kind, "in a later call"))
    except Declined as refusal:  # A kernel may look at the values, so this counts only if nothing could be judged.
        answer.declined = str(refusal) if procedure.ratio is None else answer.declined
    if can_go_on and procedure.is_worth_calling_again:
        _note(procedure, procedure.output_kept())
    if can_go_on:  # This comes last, since its call could put back what `output_kept` looks for.
        _note(procedure, procedure.inference())


def _note(procedure: Procedure, *found: list[Finding] | Finding | None) -> None:
    for each in filter(None, found):
        procedure.findings += each if isinstance(each, list) else [each]


def _conclude(procedure: Procedure) -> Result:
    check, answer, findings = procedure.setup.check, procedure.answer, procedure.findings
    if answer.declined and not findings:  # A wrong forward still fails when only the backward is declined.
        return check.result(status="unsupported", reason=answer.declined)
    status: Status = "fail" if any(each.kind != "exception" for each in findings) else "error" if findings else "pass"
    result = check.result(status=status, findings=findings, kernel=answer.kernel, ratio=stored_figure(procedure.ratio))
    procedure.annotate(result)
    return result


def _conclude_from_exception(procedure: Procedure, raised: KernelRaised) -> Result:
    setup, error, earlier = procedure.setup, raised.error, procedure.findings

    def result(status: Status, *last: Finding) -> Result:
        if raised.call:
            for each in last:
                each.in_inference, each.call, each.kernel = raised.in_inference, raised.call.id, raised.answer.kernel
        return setup.check.result(status=status, findings=[*last, *earlier], kernel=raised.answer.kernel)

    if isinstance(error, ProcessSpoilt):
        return result("fail", Finding("process_state", str(error)))
    if is_out_of_memory(error):
        was_wrong = any(each.kind != "exception" for each in earlier)
        return result("fail") if was_wrong else setup.check.result(status="out_of_memory", reason=one_line(error))
    _log(error)
    if fault := device_fault(setup.device):  # Which call raises it first is luck, so the device's own words are given.
        return result("crash", Finding.of_error("crash", f"left {setup.device} unusable: ", fault))
    if isinstance(procedure, Invalid):
        return result("fail" if earlier else "pass")
    part = "backward" if raised.answer.outputs and procedure.problem.grads else "forward"
    return result("error", Finding.of_error("exception", f"the {part} raised ", one_line(error)))


def _apart_from_nan(result: Result, setup: Setup) -> Result:
    """Some kernels tolerate only finite junk in unused slots, which is a lesser fault."""
    problem = setup.case.problem
    if result.status == "fail" and isinstance(problem, PackedProblem) and problem.unused == "nan":
        finite = replace(setup.case, problem=replace(problem, unused="junk"))
        if _run(setup.on(finite)).status == "pass":
            result.findings = [renamed(each, "unused_nan", "it is right with finite junk") for each in result.findings]
    return result


def _log(error: BaseException) -> None:
    with contextlib.suppress(Exception):  # Printing runs the exception's own code.
        traceback.print_exception(error, limit=-6)
