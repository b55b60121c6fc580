"""One check, from its case to its result, inside a worker."""

import functools
import math
import traceback
from collections.abc import Callable

import torch

from sdpa_cases.problem import Problem
from sdpa_cases.tensors import Inputs
from sdpa_harness.backends.base import Answer, Backend, Declined
from sdpa_harness.backends.devices import is_usable, synchronize
from sdpa_harness.errors import one_line
from sdpa_harness.oracle.compare import check_form
from sdpa_harness.oracle.judge import Oracle
from sdpa_harness.results.records import Finding, Result
from sdpa_harness.runner.loading import load_backend, load_guard
from sdpa_harness.runner.messages import KERNEL_RETURNED, KERNEL_STARTED, Check


def run_check(check: Check, device: torch.device, notify: Callable[[str], None] = lambda _: None) -> Result:
    """`notify` hears when the kernel starts and returns, since only that time counts toward the timeout."""
    try:
        return _run(check, device, notify)
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        return check.result(status="out_of_memory", reason=one_line(error))


def _run(check: Check, device: torch.device, notify: Callable[[str], None]) -> Result:
    backend = load_backend(check.backend)
    guard = load_guard(check.guard) if check.guard else None
    if reason := backend.why_unavailable(device):
        return check.result(status="unsupported", reason=reason)
    inputs = check.case.inputs(device)
    answer, declined = Answer(), None

    notify(KERNEL_STARTED)
    try:
        try:
            backend.run(check.case.problem, inputs, guard, answer)
        except Declined as refusal:
            declined = str(refusal)
        synchronize(device)
    except BaseException as error:  # sys.exit() in a kernel is its fault too
        if _is_out_of_memory(error):
            raise
        return _raised(check, answer, error, device)
    notify(KERNEL_RETURNED)

    if "out" not in answer.outputs:
        return check.result(status="unsupported", reason=declined)
    result = _judged(check, backend, inputs, answer, device)
    if declined and result.status == "pass":  # a wrong forward still fails when only the backward is declined
        return check.result(status="unsupported", reason=declined)
    return result


def _raised(check: Check, answer: Answer, error: BaseException, device: torch.device) -> Result:
    traceback.print_exc(limit=-6)
    if not is_usable(device):
        finding = Finding("crash", f"left {device} unusable: {one_line(error)}")
        return check.result(status="crash", findings=[finding], kernel=answer.kernel)
    finding = Finding("exception", f"the {'backward' if answer.outputs else 'forward'} raised {one_line(error)}")
    return check.result(status="error", findings=[finding], kernel=answer.kernel)


def _judged(check: Check, backend: Backend, inputs: Inputs, answer: Answer, device: torch.device) -> Result:
    problem = check.case.problem
    findings, outputs = [], {}
    if backend.forced_kernel not in (None, answer.kernel):
        findings.append(Finding("wrong_kernel", f"{answer.kernel or 'no kernel'} ran, not {backend.forced_kernel}"))
    for name, found in answer.outputs.items():
        shape = problem.shape("grad_out" if name == "out" else name.removeprefix("d"))
        if finding := check_form(name, found, torch.Size(shape), inputs.q.dtype, inputs.q.device):
            findings.append(finding)
        else:
            outputs[name] = found
    if "out" not in outputs:
        return check.result(status="fail", findings=findings, kernel=answer.kernel)
    verdict = _oracle(problem, device).judge(outputs, backend.support.conventions)
    findings += verdict.findings
    return check.result(
        status="fail" if findings else "pass",
        findings=findings,
        kernel=answer.kernel,
        ratio=float(f"{verdict.ratio:.4g}") if math.isfinite(verdict.ratio) else None,
        padding_rows=verdict.padding_rows,
    )


@functools.lru_cache(maxsize=1)  # the checks of one problem follow each other
def _oracle(problem: Problem, device: torch.device) -> Oracle:
    oracle = Oracle(problem, device)
    oracle.confirm()
    return oracle


def _is_out_of_memory(error: BaseException) -> bool:
    # The CPU and MPS allocators raise a plain RuntimeError.
    plain = isinstance(error, RuntimeError) and any(
        text in str(error) for text in ("DefaultCPUAllocator", "MPS backend out of memory")
    )
    return plain or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
