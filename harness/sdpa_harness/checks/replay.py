"""Checks several attention calls (steps) that reuse one set of buffers: as CUDA graph replays, or else eagerly.

Each step is only compared with the reference, since an extra call would disturb the state that it leaves for the next.
"""

from collections.abc import Callable, Sequence

import torch

from sdpa_cases.problem import Problem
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
    is_graphed = has_graphs(setup.device) and not setup.backend.replays_eagerly
    progress.details["replay"] = "graph" if is_graphed else "eager"
    _check_steps(setup, progress, setup.case.problem.steps, is_graphed=is_graphed)


def _check_steps(setup: Setup, progress: Progress, steps: Sequence[Problem], *, is_graphed: bool) -> None:
    """Runs the steps in one new set of buffers, and ends at the first that is wrong."""
    caller, result, findings = Caller(setup), progress.result, progress.findings
    for number, step in enumerate(steps, 1):
        with as_kernel(result, setup):
            if number == 1:
                static_call = setup.backend.prepare_static_call(setup.case.problem, caller.inputs, result)
            static_call.load(step)
        if result.declined:
            return
        caller.problem, watch = step, InputWatch.of(caller.inputs).findings
        with progress.on_exception(watch), as_kernel(result, setup):
            if number == 1:
                launch = capture_graph(static_call.launch, setup.device) if is_graphed else static_call.launch
            if isinstance(launch, Finding):
                findings.append(launch)
                return
            launch()
            static_call.collect()
        if result.declined:
            return

        outputs, _ = caller.inspect(progress, watch())
        if "out" in outputs:
            verdict = Oracle(step, setup.device).judge(outputs, caller.conventions)
            findings += verdict.findings
            progress.ratio = max(progress.ratio or 0.0, verdict.ratio)
        wrote = any(each.kind in ("input_changed", "out_of_bounds_write") for each in findings)
        if number == 1:  # Views keep the first step's memory alive, so that no new buffer can land on its address.
            first_buffers = {name: tensor.detach() for name, tensor in static_call.buffers().items()}
        elif findings and not wrote:
            alone = Progress()
            _check_steps(setup, alone, [step], is_graphed=False)
            if not (alone.findings or alone.result.declined):
                findings = [in_context(each, "it is right in fresh buffers", "left_over") for each in findings]
        for name, tensor in static_call.buffers().items():
            if name not in first_buffers or tensor.data_ptr() != first_buffers[name].data_ptr():
                message = f"the buffer {name} is not where the first step left it, so a graph would miss it"
                findings.append(Finding("buffer_moved", message))
        if findings:
            progress.findings = [in_context(each, f"step {number} of {len(steps)}") for each in findings]
            return
