"""Whether a huge case fits, asked before anything is allocated: on a CPU, trying can get the process killed."""

import math
from pathlib import Path

import torch

from sdpa_cases import Case
from sdpa_cases.layouts import element_bytes

_GIGABYTE = 2**30
_OWN_WORK = 2 * _GIGABYTE  # the sampled reference, and pieces of tensors in float64
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def why_it_cannot_fit(case: Case, device: torch.device, *, unfused: bool) -> str | None:
    needed, free = bytes_needed(case, unfused=unfused), free_bytes(device)
    return (
        f"needs more memory than is free. About {needed / _GIGABYTE:.0f} GB, of {free / _GIGABYTE:.0f}"
        if needed > free
        else None
    )


def bytes_needed(case: Case, *, unfused: bool) -> int:
    problem, placements = case.problem, case.placements()
    size, work = element_bytes(problem, "q"), max(4, element_bytes(problem, "q"))
    elements = {tensor: math.prod(problem.shape(tensor)) for tensor in ("q", "k", "v", "grad_out")}
    buffers = {each.shared or name: each.extent * element_bytes(problem, name) for name, each in placements.items()}
    qkv = elements["q"] + elements["k"] + elements["v"]
    total = _OWN_WORK + sum(buffers.values()) + size * elements["grad_out"]
    if any(layout != "contiguous" for layout in vars(case.layouts).values()):
        total += size * qkv  # a kernel or a guard may copy them
    if problem.grads:
        total += (size + work) * qkv + size * elements["grad_out"]  # summed in float32, from a copy of grad_out
    if "mask" in placements:
        # It is made additive. GPU kernels then pad its rows, in another copy.
        total += math.prod(placements["mask"].shape) * (size + 1 if problem.mask_type == "bool" else size)
    if unfused:
        scores = math.prod(problem.score_shape)
        total += work * ((5 if problem.grads else 3) * scores + 2 * (qkv + elements["grad_out"]))
    return total


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    import psutil  # a GPU runner can do without it

    limits = (path.read_text().strip() for path in _CGROUP_LIMITS if path.exists())
    return min([int(psutil.virtual_memory().available), *(int(limit) for limit in limits if limit.isdigit())])
