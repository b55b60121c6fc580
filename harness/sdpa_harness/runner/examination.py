"""What is wrong with a call that a backend has answered: the comparison, then the invariants."""

import functools

import torch
from torch import Tensor

from sdpa_cases.problem import Problem
from sdpa_harness.backends.base import Answer, Backend, Declined
from sdpa_harness.oracle import dropout, invariants, memory
from sdpa_harness.oracle.bits import same
from sdpa_harness.oracle.compare import as_plain_tensor, renamed
from sdpa_harness.oracle.judge import Oracle, Verdict
from sdpa_harness.oracle.subject import Subject
from sdpa_harness.results.records import Finding
from sdpa_harness.runner.calls import Caller, KernelRaised, Malformed, ignoring_exceptions


@functools.lru_cache(maxsize=1)  # the checks of one problem follow each other
@torch.enable_grad()
def _oracle(problem: Problem, device: torch.device) -> Oracle:
    oracle = Oracle(problem, device)
    oracle.confirm()
    return oracle


def examine(
    caller: Caller, backend: Backend, answer: Answer, damage: list[Finding], device: torch.device
) -> tuple[list[Finding], Verdict | None]:
    problem, conventions = caller.problem, caller.conventions
    outputs, malformed = caller.well_formed(answer)
    findings = [*malformed, *answer.findings, *damage, *wrong_kernel(backend, answer)]
    if "out" not in outputs:
        return findings, None
    oracle = _oracle(problem, device)
    verdict = None if problem.dropout else oracle.judge_once(outputs, conventions)
    findings += verdict.findings if verdict else []
    if malformed or damage or answer.declined:
        return findings, verdict  # further calls would show only the consequences, or not count

    subject = caller.subject()
    try:
        changed = _changed_in_a_second_call(subject, outputs)
        if unstable := memory.repeats(subject, outputs, changed):
            return [*findings, unstable], verdict
        if verdict is None:
            recovered = dropout.examine(subject, oracle)
            oracle = recovered.oracle
            verdict = oracle.judge_once(outputs, conventions)
            findings += recovered.findings + _blame_dropout_backward(verdict.findings)
        if changed and not verdict.findings:
            later_findings = oracle.judge_once({**outputs, **changed, "out": outputs["out"]}, conventions).findings
            findings += [
                renamed(each, "shared_state", "with another forward before the backward") for each in later_findings
            ]
        findings += _broken_invariants(subject, oracle, verdict, outputs)
    except Malformed as later:
        findings.append(renamed(later.finding, later.finding.kind, "in a later call"))
    except KernelRaised as raised:
        raised.findings = findings
        raise
    except Declined as refusal:
        answer.declined = answer.declined if verdict else str(refusal)  # it may look at the values, which is its right
    if not same(answer.outputs["out"].detach().reshape_as(outputs["out"]), outputs["out"]):
        findings.append(Finding("output_overwritten", "a later call changed the output of this one", tensor="out"))
    return findings, verdict


def examine_forward(caller: Caller, answer: Answer, device: torch.device) -> list[Finding]:
    """For a call whose backward has raised. An excuse for that must not cover its output."""
    problem = caller.problem
    if "out" not in answer.outputs or problem.dropout or problem.is_empty or problem.invalid != "none":
        return []
    outputs, malformed = caller.well_formed(Answer({"out": as_plain_tensor(answer.outputs["out"])}))
    return malformed or _oracle(problem, device).judge_once(outputs, caller.conventions).findings


def _changed_in_a_second_call(subject: Subject, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    try:
        with memory.nan_in_new_tensors():
            return memory.changed_in_another_call(subject, outputs)
    except Declined:  # oneDNN declines in deterministic mode, and the other invariants still apply to it.
        return memory.changed_in_another_call(subject, outputs)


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
        with ignoring_exceptions(subject.inputs.q.device):  # refusing NaN aloud does not hide it
            found.append(invariants.nan_reaches_the_output(subject, expectation))
    return [finding for finding in found if finding]


def wrong_kernel(backend: Backend, answer: Answer) -> list[Finding]:
    if backend.forced_kernel in (None, answer.kernel):
        return []
    return [Finding("wrong_kernel", f"{answer.kernel or 'no kernel'} ran, not {backend.forced_kernel}")]
