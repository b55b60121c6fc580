"""A sequence of steps through one set of buffers: replays of one graph on a GPU, and eager calls elsewhere."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from sdpa_cases import Case
from sdpa_cases.problem import Problem
from sdpa_harness.backends.base import Answer, Backend, Stage
from sdpa_harness.devices import device_fault, is_out_of_memory, synchronize
from sdpa_harness.errors import one_line
from sdpa_harness.oracle.compare import renamed
from sdpa_harness.oracle.judge import Oracle
from sdpa_harness.results.records import Finding
from sdpa_harness.runner.calls import Caller, as_kernel
from sdpa_harness.runner.examination import wrong_kernel


@dataclass
class Replayed:
    how: str
    answer: Answer = field(default_factory=Answer)
    findings: list[Finding] = field(default_factory=list)
    ratio: float = 0.0


class _NotCapturable(Exception):
    pass


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def captured(launch: Callable[[], None], device: torch.device) -> Callable[[], None]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    synchronize(device)
    with torch.cuda.stream(stream):
        launch()  # compiles and tunes, which a capture forbids
    synchronize(device)
    try:
        with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):  # a failed capture leaves its stream on
            launch()
    except RuntimeError as error:
        if is_out_of_memory(error) or device_fault(device):
            raise
        raise _NotCapturable(one_line(error)) from None
    return graph.replay


def replay(case: Case, backend: Backend, device: torch.device, notify: Callable[[object], None]) -> Replayed:
    """It ends at the first step that is wrong."""
    graphed = has_graphs(device) and not backend.replays_eagerly
    caller, replayed = Caller(case, backend, None, device, notify), Replayed("graph" if graphed else "eager")
    answer, steps = replayed.answer, case.problem.steps
    stage: Stage | None = None
    launch: Callable[[], None] | None = None
    first: dict[str, torch.Tensor] = {}
    for number, step in enumerate(steps, 1):
        with as_kernel(answer, device, notify):
            stage = stage or backend.stage(case.problem, caller.inputs, answer)
            stage.load(step)
            try:
                launch = launch or (captured(stage.launch, device) if graphed else stage.launch)
            except _NotCapturable as error:
                replayed.findings = [Finding("not_capturable", f"it claims replay, and its capture raised {error}")]
                return replayed
            launch()
            stage.collect()
        if answer.declined or stage is None:
            return replayed
        # Views keep the first step's memory alive, so that no new buffer can land on its address.
        first = first or {name: tensor.detach() for name, tensor in stage.buffers().items()}
        caller.problem = step
        findings, ratio = _judged(caller, backend, answer, device)
        if findings and number > 1 and _is_right_alone(case, step, backend, device, notify):
            findings = [renamed(each, "left_over", "it is right in fresh buffers") for each in findings]
        findings += [
            Finding("buffer_moved", f"the buffer {name} is not where the first step left it, so a graph would miss it")
            for name, tensor in stage.buffers().items()
            if name not in first or tensor.data_ptr() != first[name].data_ptr()
        ]
        replayed.ratio = max(replayed.ratio, ratio)
        replayed.findings = [renamed(each, each.kind, f"step {number} of {len(steps)}") for each in findings]
        if findings:
            break
    return replayed


def _judged(caller: Caller, backend: Backend, answer: Answer, device: torch.device) -> tuple[list[Finding], float]:
    outputs, findings = caller.well_formed(answer)
    findings += [*answer.findings, *wrong_kernel(backend, answer)]
    if "out" not in outputs:
        return findings, 0.0
    verdict = Oracle(caller.problem, device).judge(outputs, caller.conventions)
    return findings + verdict.findings, verdict.ratio


def _is_right_alone(
    case: Case, step: Problem, backend: Backend, device: torch.device, notify: Callable[[object], None]
) -> bool:
    """In fresh buffers of the same sizes."""
    caller, answer = Caller(case, backend, None, device, notify), Answer()
    with as_kernel(answer, device, notify):
        stage = backend.stage(case.problem, caller.inputs, answer)
        stage.load(step)
        stage.launch()
        stage.collect()
    caller.problem = step
    return not answer.declined and not _judged(caller, backend, answer, device)[0]
