"""One check, from its case to its result, inside a worker."""

import contextlib
import functools
import math
import traceback
from collections.abc import Callable

import torch
from torch import Tensor

from sdpa_cases.problem import Problem
from sdpa_cases.values import torch_dtype
from sdpa_harness.backends.base import Answer, Backend, Declined
from sdpa_harness.backends.devices import is_usable, why_not_held
from sdpa_harness.backends.switches import restore_switches
from sdpa_harness.errors import one_line
from sdpa_harness.oracle import dropout, empty, huge, invariants, memory
from sdpa_harness.oracle.compare import renamed
from sdpa_harness.oracle.judge import Oracle, Verdict
from sdpa_harness.oracle.subject import Subject, differs
from sdpa_harness.results.records import Finding, Result
from sdpa_harness.runner.calls import Caller, KernelRaised, Malformed
from sdpa_harness.runner.capacity import why_it_cannot_fit
from sdpa_harness.runner.loading import load_backend, load_guard
from sdpa_harness.runner.messages import Check

# Outside the CUDA allocator, a failed allocation is a plain RuntimeError.
_PLAIN_OUT_OF_MEMORY = ("DefaultCPUAllocator", "backend out of memory", "error: out of memory", "STATUS_ALLOC_FAILED")


def run_check(check: Check, device: torch.device, notify: Callable[[str], None] = lambda _: None) -> Result:
    """`notify` hears when the kernel starts and returns, since only that time counts toward the timeout."""
    try:
        return _run(check, device, notify)
    except KernelRaised as raised:
        return _raised(check, raised, device)
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        return check.result(status="out_of_memory", reason=one_line(error))


@functools.lru_cache(maxsize=1)  # the checks of one problem follow each other
@torch.enable_grad()
def _oracle(problem: Problem, device: torch.device) -> Oracle:
    oracle = Oracle(problem, device)
    oracle.confirm()
    return oracle


def _run(check: Check, device: torch.device, notify: Callable[[str], None]) -> Result:
    backend = load_backend(check.backend)
    guard = load_guard(check.guard) if check.guard else None
    if reason := backend.why_unavailable(device) or why_not_held(torch_dtype(check.case.problem.dtype), device):
        return check.result(status="unsupported", reason=reason)
    restore_switches()
    for call in check.case.calls():
        if call.problem.huge and (reason := why_it_cannot_fit(call, device, unfused=backend.is_unfused(call, device))):
            return check.result(status="out_of_memory", reason=reason)
    for earlier in check.case.calls()[:-1]:
        with contextlib.suppress(KernelRaised):  # only its effect on this call is judged here
            Caller(earlier, backend, guard, device, notify).answer()

    caller = Caller(check.case, backend, guard, device, notify)
    if caller.problem.huge:
        return _run_huge(check, caller, backend, device)
    watch = memory.InputWatch(caller.inputs)
    memory.dirty_allocator(caller.inputs)
    answer = caller.answer()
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
        if backend.forced_kernel not in (None, answer.kernel):
            answer.declined = "torch answered the empty call without running this kernel"
        return _concluded(check, answer, findings)

    findings, verdict = _examine(caller, backend, answer, watch.findings(), device)
    if verdict is None:
        return _concluded(check, answer, findings)
    return _concluded(check, answer, findings, verdict.ratio, verdict.padding_rows)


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


def _wrong_kernel(backend: Backend, answer: Answer) -> list[Finding]:
    if backend.forced_kernel in (None, answer.kernel):
        return []
    return [Finding("wrong_kernel", f"{answer.kernel or 'no kernel'} ran, not {backend.forced_kernel}")]


def _run_huge(check: Check, caller: Caller, backend: Backend, device: torch.device) -> Result:
    answer = caller.answer()
    if answer.declined:
        return check.result(status="unsupported", reason=answer.declined)
    outputs, findings = caller.well_formed(answer)
    answer.outputs.clear()
    if findings := findings + _wrong_kernel(backend, answer):
        return _concluded(check, answer, findings)
    subject = Subject(caller.problem, caller.inputs, backend.support.conventions, caller.outputs)
    examiner = huge.Examiner(check.case, subject, device)
    try:
        findings = examiner.examine(outputs)
    except Malformed as later:
        findings = [renamed(later.finding, later.finding.kind, "in a later call")]
    except Declined as refusal:
        answer.declined = str(refusal)
    return _concluded(check, answer, findings, examiner.ratio)


def _examine(
    caller: Caller, backend: Backend, answer: Answer, damage: list[Finding], device: torch.device
) -> tuple[list[Finding], Verdict | None]:
    problem, conventions = caller.problem, backend.support.conventions
    outputs, malformed = caller.well_formed(answer)
    findings = [*malformed, *damage, *_wrong_kernel(backend, answer)]
    if "out" not in outputs:
        return findings, None
    oracle = _oracle(problem, device)
    verdict = None if problem.dropout else oracle.judge(outputs, conventions)
    findings += verdict.findings if verdict else []
    if malformed or damage or answer.declined:
        return findings, verdict  # further calls would show only the consequences, or not count

    subject = Subject(problem, caller.inputs, conventions, caller.outputs)
    try:
        again = memory.call_on_nan_memory(subject)
        if unstable := memory.repeats(subject, outputs, again):
            return [*findings, unstable], verdict
        if verdict is None:
            recovered = dropout.examine(subject, oracle.device)
            oracle = Oracle(problem, device, recovered.keep)
            verdict = oracle.judge(outputs, conventions)
            findings += recovered.findings + _blame_dropout_backward(verdict.findings)
        if not verdict.findings and any(differs(again[name], outputs[name]).any() for name in again):
            later_findings = oracle.judge({**again, "out": outputs["out"]}, conventions).findings
            findings += [
                renamed(each, "shared_state", "with another forward before the backward") for each in later_findings
            ]
        findings += _broken_invariants(subject, oracle, verdict, outputs)
    except Malformed as later:
        findings.append(renamed(later.finding, later.finding.kind, "in a later call"))
    except Declined as refusal:
        answer.declined = answer.declined if verdict else str(refusal)  # it may look at the values, which is its right
    if differs(answer.outputs["out"].detach().reshape_as(outputs["out"]), outputs["out"]).any():
        findings.append(Finding("output_overwritten", "a later call changed the output of this one", tensor="out"))
    return findings, verdict


def _blame_dropout_backward(findings: list[Finding]) -> list[Finding]:
    if any(finding.tensor == "out" for finding in findings):
        return findings
    context = "the gradients do not follow the weights that the forward kept"
    return [renamed(each, "dropout_backward", context) if each.kind == "mismatch" else each for each in findings]


def _broken_invariants(subject: Subject, oracle: Oracle, verdict: Verdict, outputs: dict[str, Tensor]) -> list[Finding]:
    """Where the comparison has failed already, they run only if they can tell something new."""
    kinds = {finding.kind for finding in verdict.findings}
    out_is_right = all(finding.tensor != "out" for finding in verdict.findings)
    expectation, found = verdict.expectation, []
    if "lost_normalizer" not in kinds:
        found.append(invariants.dv_sums_to_grad_out(outputs, expectation))
    if out_is_right or "nonfinite" not in kinds:
        found.append(invariants.weights_sum_to_one(subject, expectation))
    if out_is_right:
        found.append(invariants.hidden_keys_change_nothing(subject, oracle.operands, expectation))
        try:
            found.append(invariants.nan_reaches_the_output(subject, expectation))
        except KernelRaised:  # refusing NaN aloud does not hide it
            if not is_usable(subject.inputs.q.device):
                raise
    return [finding for finding in found if finding]


def _raised(check: Check, raised: KernelRaised, device: torch.device) -> Result:
    error, answer = raised.error, raised.answer
    if _is_out_of_memory(error):
        return check.result(status="out_of_memory", reason=one_line(error))
    traceback.print_exception(error, limit=-6)
    if not is_usable(device):
        finding = Finding("crash", f"left {device} unusable: {one_line(error)}")
        return check.result(status="crash", findings=[finding], kernel=answer.kernel)
    if check.case.problem.invalid != "none":
        return check.result(status="pass", kernel=answer.kernel)
    finding = Finding("exception", f"the {'backward' if answer.outputs else 'forward'} raised {one_line(error)}")
    return check.result(status="error", findings=[finding], kernel=answer.kernel)


def _is_out_of_memory(error: BaseException) -> bool:
    plain = isinstance(error, RuntimeError) and any(text in str(error) for text in _PLAIN_OUT_OF_MEMORY)
    return plain or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
