"""Describes the tensors of a case, for listings and bug reports. It does not import torch."""

from sdpa_cases import Case
from sdpa_cases.features import per_head
from sdpa_cases.layouts import element_bytes
from sdpa_cases.packed import PackedProblem, Packing
from sdpa_harness.report.causes import bug_report_lines


def describe(case: Case) -> list[str]:
    problem, lines = case.problem, []
    if problem.is_model:
        return [f"the model {problem.axis('model')}, which makes calls of its own"]
    if isinstance(problem, PackedProblem):
        packing, cache = Packing(problem), "fp8" if problem.fp8_cache else problem.dtype
        for name in ("q", "k", "v", "out"):
            dtype, placement = cache if name in ("k", "v") else problem.dtype, packing.placement(name)
            lines.append(f"{name:9} {dtype}, shape {placement.shape}, strides {placement.strides}")
        for number, step in enumerate(problem.steps, 1):
            lines += [f"step {number}    {name} {each}" for name, each in packing.step(step).metadata.items()]
        return lines
    for tensor, placement in case.call_placements().items():
        if (tensor, problem.mask_type) == ("mask", "causal_bias"):
            lines.append(f"mask      a CausalBias of {problem.q_len} by {problem.kv_len}, which holds no data")
            continue
        dtype = problem.dtype_of(tensor)
        line = f"{tensor:9} {dtype}, shape {placement.shape}, strides {placement.strides}, offset {placement.offset}"
        if placement.offset:
            line += f" ({placement.offset * element_bytes(problem, tensor)} bytes)"
        lines.append(f"{line}, in the buffer {placement.shared}" if placement.shared else line)
    lines += [f"{name:9} fp32, {numbers}" for name, numbers in per_head(problem).items()]
    if problem.invalid != "none":
        lines.append(f"the invalid call {problem.invalid} is made from these")
    return lines + bug_report_lines(case.id)
