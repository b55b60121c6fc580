"""Describes the tensors of a case."""

from sdpa_cases import Case
from sdpa_cases.features import per_head
from sdpa_cases.kinds import ModelProblem
from sdpa_cases.layouts import element_bytes
from sdpa_cases.packed import PackedProblem, Packing
from sdpa_harness.report.causes import report_lines


def describe(case: Case) -> list[str]:
    problem, lines = case.problem, []
    if isinstance(problem, ModelProblem):
        return [f"the model {problem.model}, which makes calls of its own"]
    if isinstance(problem, PackedProblem):
        packing, cache = Packing(problem), "fp8" if problem.fp8_cache else problem.dtype
        forms = {name: packing.placement(name) for name in ("q", "k", "v", "out")}
        lines = [
            f"{name:9} {cache if name in ('k', 'v') else problem.dtype}, shape {each.shape}, strides {each.strides}"
            for name, each in forms.items()
        ]
        steps = [packing.step(step).metadata for step in problem.steps]
        return lines + [
            f"step {at}    {name} {each}" for at, step in enumerate(steps, 1) for name, each in step.items()
        ]
    for tensor, placement in case.call_placements().items():
        if (tensor, problem.mask_type) == ("mask", "causal_bias"):
            lines.append(f"mask      a CausalBias of {problem.q_len} by {problem.kv_len}, which holds no data")
            continue
        dtype = problem.dtype_of(tensor)
        line = f"{tensor:9} {dtype}, shape {placement.shape}, strides {placement.strides}, offset {placement.offset}"
        line += f" ({placement.offset * element_bytes(problem, tensor)} bytes)" if placement.offset else ""
        lines.append(line + (f", in the buffer {placement.shared}" if placement.shared else ""))
    lines += [f"{name:9} fp32, {numbers}" for name, numbers in per_head(problem).items()]
    if problem.invalid != "none":
        lines.append(f"the invalid call {problem.invalid} is made from these")
    return lines + report_lines(case.id)
