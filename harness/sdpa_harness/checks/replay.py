"""Checks several steps through one set of buffers: replays of a graph on a GPU, and eager calls elsewhere.

No invariant is tested, since a further call would disturb the state that one step leaves for the next.
"""

from collections.abc import Callable

import torch

from sdpa_cases.problem import Problem
from sdpa_harness.backends import Stage
from sdpa_harness.checks.calls import Caller, Progress, Setup, as_kernel
from sdpa_harness.devices import device_fault, is_out_of_memory, synchronize
from sdpa_harness.errors import one_line
from sdpa_harness.oracle.bits import InputWatch
from sdpa_harness.oracle.compare import Oracle, in_context
from sdpa_harness.results.records import Finding


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def capture_graph(launch: Callable[[], None], device: torch.device) -> Callable[[], None] | Finding:
    """Returns the function that replays the graph, or why there is none."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    synchronize(device)
    with torch.cuda.stream(stream):
        launch()  # This compiles and tunes, which a capture forbids.
    synchronize(device)
    try:
        # A failed capture leaves its stream current, so the outer context restores ours.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
            launch()
    except RuntimeError as error:
        if is_out_of_memory(error) or device_fault(device):
            raise
        return Finding.of_error("not_capturable", "it claims replay, and its capture raised ", one_line(error))
    return graph.replay


def check_replay(setup: Setup, progress: Progress) -> None:
    """Ends at the first step that is wrong."""
    caller, answer, steps = Caller(setup), progress.answer, setup.case.problem.steps
    is_graphed = has_graphs(setup.device) and not setup.backend.replays_eagerly
    progress.details["replay"] = "graph" if is_graphed else "eager"
    first: dict[str, torch.Tensor] = {}
    for number, step in enumerate(steps, 1):
        with as_kernel(answer, setup):
            if number == 1:
                stage = setup.backend.stage(setup.case.problem, caller.inputs, answer)
            stage.load(step)
        if answer.declined:
            return
        caller.problem, watch = step, InputWatch.of(caller.inputs).findings
        with progress.on_exception(watch, setup.device), as_kernel(answer, setup):
            if number == 1:
                launch = capture_graph(stage.launch, setup.device) if is_graphed else stage.launch
            if isinstance(launch, Finding):
                progress.findings.append(launch)
                return
            launch()
            stage.collect()
        if answer.declined:
            return
        _judge_step(caller, progress, watch())
        if not first:  # Views keep the first step's memory alive, so that no new buffer can land on its address.
            first = {name: tensor.detach() for name, tensor in stage.buffers().items()}
        findings = progress.findings
        wrote = any(each.kind in ("input_changed", "out_of_bounds_write") for each in findings)
        if findings and number > 1 and not wrote and _is_right_in_fresh_buffers(setup, step):
            findings = [in_context(each, "it is right in fresh buffers", "left_over") for each in findings]
        findings = findings + _moved_buffers(stage, first)
        if findings:
            progress.findings = [in_context(each, f"step {number} of {len(steps)}") for each in findings]
            return


def _judge_step(caller: Caller, progress: Progress, writes: list[Finding]) -> None:
    outputs, _ = caller.inspect(progress, writes)
    if "out" in outputs:
        verdict = Oracle(caller.problem, caller.setup.device).judge(outputs, caller.conventions)
        progress.findings += verdict.findings
        progress.ratio = max(progress.ratio or 0.0, verdict.ratio)


def _moved_buffers(stage: Stage, first: dict[str, torch.Tensor]) -> list[Finding]:
    return [
        Finding("buffer_moved", f"the buffer {name} is not where the first step left it, so a graph would miss it")
        for name, tensor in stage.buffers().items()
        if name not in first or tensor.data_ptr() != first[name].data_ptr()
    ]


def _is_right_in_fresh_buffers(setup: Setup, step: Problem) -> bool:
    caller, alone = Caller(setup), Progress()
    caller.problem = step
    with as_kernel(alone.answer, setup):
        stage = setup.backend.stage(setup.case.problem, caller.inputs, alone.answer)
        stage.load(step)
        stage.launch()
        stage.collect()
    if alone.answer.declined:
        return False
    _judge_step(caller, alone, writes=[])
    return not alone.findings
