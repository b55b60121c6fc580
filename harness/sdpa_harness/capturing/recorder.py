"""Writes a program's distinct calls to a capture. Each is on disk before its kernel runs, which may crash."""

import contextlib
import functools
import os
import threading
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from sdpa_cases import CaseError, captured
from sdpa_cases.captured import Line
from sdpa_harness.backends.environment import describe_environment, float32_matmul_format
from sdpa_harness.backends.families.torch_sdpa import chosen_kernel
from sdpa_harness.capturing import files
from sdpa_harness.capturing.describe import Described, describe
from sdpa_harness.capturing.intercept import Call, intercepting
from sdpa_harness.capturing.live import LiveCall, nonfinite_input, on_backward, why_unjudged
from sdpa_harness.capturing.places import Places
from sdpa_harness.errors import WrongCall
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.precision import FORMATS
from sdpa_harness.results.known_issues import load_known_issues, mark_known
from sdpa_harness.results.records import Finding, Result

MAX_CASES = 5000


@contextlib.contextmanager
def capture(path: str | Path = files.DEFAULT_PATH, *, values: bool = False, check: bool = False) -> Iterator[None]:
    """Record each distinct SDPA call that this process makes in the block, as a suite for `run --suite`.

    Args:
        path: the capture to write. An earlier capture there is replaced.
        values: also store the tensors of each module's first such call, in a folder beside it.
        check: judge each call as it is made, and raise WrongCall at the first that is wrong.
    """
    with files.replacing(Path(path)) as draft, recording(draft.path, values=values, check=check):
        yield


@contextlib.contextmanager
def recording(path: Path, *, values: bool, check: bool) -> Iterator[None]:
    """Adds this process's calls to a capture that has been started. Several processes may do so at once."""
    recorder = _Recorder(path, values, check)
    try:
        with _without_compiling(), intercepting(recorder):
            yield
    finally:
        if recorder.calls:
            files.append(path, Line(calls=recorder.calls, judged=recorder.judged))


def _without_compiling() -> contextlib.AbstractContextManager[object]:
    """Returns a context that turns torch.compile off, since compiled code calls its kernel directly."""
    from torch import _dynamo

    if torch.__version__ < "2.6":
        return _dynamo.config.patch(disable=True)  # type: ignore[no-any-return]
    return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]


class _Recorder:
    def __init__(self, path: Path, values: bool, check: bool) -> None:
        self._path, self._values, self._check = path, values, check
        self.calls = self.judged = self._judging_process = 0
        self._places, self._lock = Places(), threading.RLock()
        self._modules: dict[str, set[str]] = {}  # These modules made each case.
        self._patterns: set[bytes] = set()
        self._notes: set[tuple[str, str]] = set()
        self._bytes = self._values_bytes = 0

    def __call__(self, call: Call) -> Tensor:
        self.calls += 1
        module = self._places.current()
        if call.q.is_cuda and torch.cuda.is_current_stream_capturing():  # Reading a tensor would abort the graph.
            self._note(module, "not recorded: it is made while a CUDA graph is captured")
            return call.on()
        try:
            described = describe(call)
        except CaseError as error:
            self._note(module, f"not recorded: {error}")
            return call.on()
        self._record(module, described)
        out = self._checked(module, call, described) if self._check else call.on()
        if call.learned and out.requires_grad:
            kept = described if self._values else replace(described, values={})
            on_backward(out, functools.partial(self._record_backward, module, kept, call.learned))
        return out

    def _record_backward(self, module: str, described: Described, learned: list[str], grad_out: Tensor) -> None:
        try:
            self._record(module, described.with_backward(learned, grad_out))
        except CaseError as error:
            self._note(module, f"backward not recorded: {error}")

    def _checked(self, module: str, call: Call, described: Described) -> Tensor:
        if reason := why_unjudged(call, described):
            self._note(module, f"not judged: {reason}")
            return call.on()
        if name := nonfinite_input(described.values):
            self._stop(module, described, [f"{name} holds NaN or infinity before this call, so the cause lies earlier"])
        kernel, device = chosen_kernel(call.q, call.k, call.v, **call.options), call.q.device
        lowered = _precision_of_math(described.case.problem.dtype, device) if kernel == "math" else None

        def hear(judged: Described, findings: list[Finding], _: float) -> None:
            if findings:
                self._stop(module, judged, _explained(judged, findings, kernel, device))

        live = LiveCall(call, described, Conventions(precision=lowered), hear)
        if self._judging_process == os.getpid():
            self.judged += 1
        else:  # The first is written at once, since a process that is forked or ends abruptly gives no count.
            self._judging_process = os.getpid()
            files.append(self._path, Line(judged=1))
        try:
            out = live.call.on()
        finally:
            live.report_a_device_fault()
        live.judge(out)
        return out

    def _stop(self, module: str, described: Described, wrong: list[str]) -> None:
        self._record(module, described, wrong)
        raise WrongCall("\n".join([f"call {self.calls:,}, in {module}: {described.case.id}", *wrong]))

    def _record(self, module: str, described: Described, wrong: list[str] | None = None) -> None:
        case_id, pattern = described.case.id, described.pattern
        with self._lock:
            if not wrong and module in self._modules.get(case_id, ()):
                return
            full = len(self._modules) >= MAX_CASES or self._bytes > captured.MAX_FILE_BYTES // 2
            if not wrong and full and case_id not in self._modules:
                self._note(
                    "", f"later calls not recorded: a capture holds at most {MAX_CASES:,} distinct ones, in 128 MB"
                )
                return
            self._modules.setdefault(case_id, set()).add(module)
            line = Line(module=module, case=case_id, note=described.note, wrong=wrong or [])
            line.data = self._stored(module, described) if self._values and described.values else None
            if pattern is not None and (name := captured.digest(pattern).encode()) not in self._patterns:
                self._patterns.add(name)
                line.pattern = zlib.compress(pattern)
            self._bytes += files.append(self._path, line)

    def _stored(self, module: str, described: Described) -> str | None:
        size = sum(tensor.numel() * tensor.element_size() for tensor in described.values.values())
        if self._values_bytes + size > captured.MAX_VALUES_BYTES or described.case.problem.huge:
            self._note("", f"some values not stored: the limit is {captured.MAX_VALUES_BYTES // 2**30} GB")
            return None
        if name := nonfinite_input(described.values):
            self._note(module, f"values not stored: {name} holds NaN or infinity")
            return None
        self._values_bytes += size
        copies = {
            name: torch.empty(each.shape, dtype=each.dtype).copy_(each) for name, each in described.values.items()
        }
        return files.store_values(self._path, safetensors.torch.save(copies))

    def _note(self, module: str, note: str) -> None:
        if (module, note) not in self._notes and len(self._notes) < MAX_CASES:
            self._notes.add((module, note))
            files.append(self._path, Line(module=module, note=note))


def _precision_of_math(dtype: str, device: torch.device) -> str | None:
    """Returns MATH's matmul format if it is coarser than the dtype. MATH upcasts, so half inputs are affected too."""
    setting = float32_matmul_format(device)
    return setting if setting and dtype != "fp64" and FORMATS[setting].unit > FORMATS[dtype].unit else None


def _explained(described: Described, findings: list[Finding], kernel: str | None, device: torch.device) -> list[str]:
    environment = describe_environment(device)
    issues = [issue for issue in load_known_issues() if issue.applies_in(environment)]
    result = Result(case=described.case.id, backend="default", guard=None, status="fail", kernel=kernel)
    result.findings = findings
    mark_known(result, issues)
    known = [f"known issue {each.id}: {each.explanation}" for each in issues if each.id == result.known]
    return [
        *(finding.message for finding in findings),
        f"kernel: {kernel or 'unknown'}, on {environment.title}",
        *known,
    ]
