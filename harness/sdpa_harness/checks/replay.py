"""The check of several steps through one set of buffers: replays of a graph on a GPU, and eager calls elsewhere."""

from collections.abc import Callable, Iterator

import torch

from sdpa_cases.problem import Problem
from sdpa_harness.checks.calls import Caller, as_kernel
from sdpa_harness.checks.procedure import Procedure, Watch, left_out, wrong_kernel
from sdpa_harness.devices import device_fault, is_out_of_memory, synchronize
from sdpa_harness.errors import one_line
from sdpa_harness.oracle.bits import InputWatch
from sdpa_harness.oracle.compare import Oracle, renamed
from sdpa_harness.results.records import Finding, Result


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


class Replay(Procedure):
    """It ends at the first step that is wrong."""

    repeatable = no_races = inference = no_shared_state = dv_sum = weights_sum = hidden_keys = nan_propagates = (
        left_out(
            "A further call would disturb the state that one step leaves for the next. Cases of a single step test it."
        )
    )
    output_kept = left_out("All steps write to one output, on purpose.")
    fair_dropout = left_out("These cases have no dropout.")

    @property
    def _is_graphed(self) -> bool:
        return has_graphs(self.setup.device) and not self.setup.backend.replays_eagerly

    def build(self) -> Iterator[None]:
        self.caller, steps = Caller(self.setup), self.problem.steps
        self._launch: Callable[[], None] | None = None
        first: dict[str, torch.Tensor] = {}
        for number, step in enumerate(steps, 1):
            with as_kernel(self.answer, self.setup):
                if number == 1:
                    self._stage = self.setup.backend.stage(self.problem, self.caller.inputs, self.answer)
                self._stage.load(step)
            self.caller.problem = step
            if not self.answer.declined:
                yield
            if self.was_declined:
                return
            # Views keep the first step's memory alive, so that no new buffer can land on its address.
            first = first or {name: tensor.detach() for name, tensor in self._stage.buffers().items()}
            wrote = any(each.kind in ("input_changed", "out_of_bounds_write") for each in self.findings)
            if self.findings and number > 1 and not wrote and self._is_right_alone(step):
                self.findings = [renamed(each, "left_over", "it is right in fresh buffers") for each in self.findings]
            self.findings += self._moved_buffers(first)
            self.findings = [renamed(each, each.kind, f"step {number} of {len(steps)}") for each in self.findings]
            if self.findings:
                return

    def watch(self) -> Watch:
        return InputWatch.of(self.caller.inputs).findings

    def call(self) -> None:
        with as_kernel(self.answer, self.setup):
            try:
                launch = self._stage.launch
                self._launch = self._launch or (captured(launch, self.setup.device) if self._is_graphed else launch)
            except _NotCapturable as error:
                context = "it claims replay, and its capture raised "
                self.findings.append(Finding.of_error("not_capturable", context, str(error)))
                return
            self._launch()
            self._stage.collect()

    @property
    def was_declined(self) -> bool:
        return bool(self.answer.declined) or self._launch is None

    def judge(self) -> list[Finding]:
        if "out" not in self.outputs:
            return []
        verdict = Oracle(self.caller.problem, self.setup.device).judge(self.outputs, self.caller.conventions)
        self.ratio = max(self.ratio or 0.0, verdict.ratio)
        return verdict.findings

    def annotate(self, result: Result) -> None:
        result.replay = "graph" if self._is_graphed else "eager"

    def right_kernel(self) -> Finding | None:
        return wrong_kernel(self.setup.backend, self.answer)

    def _moved_buffers(self, first: dict[str, torch.Tensor]) -> list[Finding]:
        return [
            Finding("buffer_moved", f"the buffer {name} is not where the first step left it, so a graph would miss it")
            for name, tensor in self._stage.buffers().items()
            if name not in first or tensor.data_ptr() != first[name].data_ptr()
        ]

    def _is_right_alone(self, step: Problem) -> bool:
        """Runs the step in fresh buffers of the same sizes."""
        alone = Replay(self.setup)
        alone.caller = Caller(self.setup)
        alone.caller.problem, answer = step, alone.answer
        with as_kernel(answer, self.setup):
            stage = self.setup.backend.stage(self.problem, alone.caller.inputs, answer)
            stage.load(step)
            stage.launch()
            stage.collect()
        if answer.declined or answer.findings:
            return False
        return not (alone.check_forms() or alone.right_kernel() or alone.judge())
