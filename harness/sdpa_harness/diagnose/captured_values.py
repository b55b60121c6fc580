"""Records a model's SDPA calls in a capture file, and slices recorded tensors to shrink them. Runs in a worker."""

import contextlib
import zlib
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch

from sdpa_cases import Case, CaseError, captured
from sdpa_cases.case import applicable_axes
from sdpa_cases.values import values
from sdpa_harness.capturing import files
from sdpa_harness.capturing.describe import mask_axes
from sdpa_harness.capturing.recording import capture
from sdpa_harness.checks.calls import Setup
from sdpa_harness.checks.model import as_shipped
from sdpa_harness.errors import UsageError

_DIMS_OF_AXIS = {
    "batch": dict.fromkeys(("q", "k", "v", "mask", "grad_out"), -4),
    "heads": dict.fromkeys(("q", "k", "v", "mask", "grad_out"), -3),
    "q_len": dict.fromkeys(("q", "mask", "grad_out"), -2),
    "kv_len": {"k": -2, "v": -2, "mask": -1},
}


def capture_model(setup: Setup, path: Path) -> None:
    # The check has reported what the patch raises.
    with contextlib.suppress(Exception), as_shipped(setup) as model:
        run, _ = model.start()
        with capture(path, values=True):
            run()


def cut(setup: Setup, axis: str, start: int, stop: int, path: Path) -> Case | None:
    """Stores one range of the case's batch, heads, rows or keys as a capture. Returns its case, or None if invalid."""
    problem, tensors = setup.case.problem, dict(values(setup.case.problem))
    group = problem.heads // problem.kv_heads
    for name, dim in _DIMS_OF_AXIS[axis].items():
        if name in tensors and tensors[name].dim() >= -dim and tensors[name].shape[dim] > 1:
            first, last = (start // group, -(-stop // group)) if axis == "heads" and name in "kv" else (start, stop)
            tensors[name] = tensors[name].narrow(dim, first, last - first)
    tensors = {name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
    axes = setup.case.axes() | {axis: stop - start, "values": "normal"}
    if axis == "heads":
        axes["kv_heads"] = tensors["k"].shape[1] if group > 1 else stop - start
    axes |= {name: "" for name in axes if name.endswith("_overlap")}
    try:
        case, line = Case.of(**applicable_axes(axes)), captured.Line()
        if "mask" in tensors:
            described, bits = mask_axes(tensors["mask"], case.problem)
            named = {name: described[name] for name in ("mask", "pattern")}
            case, line.pattern = replace(case, problem=replace(case.problem, **named, window=0)), zlib.compress(bits)
        if any(case.problem.shape(name) != each.shape for name, each in tensors.items()):
            return None
        with files.replacing(path) as (draft, _):
            line.data = draft.store_values(safetensors.torch.save(tensors))
            line.case = replace(case, problem=replace(case.problem, data=""), after=None).id
            draft.append(line)
            draft.has_ended_well = True
        if draft.loss or not line.data:
            raise UsageError(f"{path}: {draft.loss}")
        return replace(case, problem=replace(case.problem, data=line.data))
    except CaseError:
        return None
