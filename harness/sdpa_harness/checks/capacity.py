"""The memory and time that a huge case needs. On a CPU, merely trying one can get a process killed."""

import contextlib
import math
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from sdpa_cases import Case
from sdpa_cases.operands.layouts import element_bytes
from sdpa_cases.problem import Problem
from sdpa_harness.checks.setup import Setup
from sdpa_harness.devices import device_module

_GIGABYTE = 2**30
_OWN_WORK = 2 * _GIGABYTE  # the sampled reference, and pieces of tensors in float64
_MULTIPLICATIONS_PER_TIMEOUT = {"cpu": 2**32}
_MULTIPLICATIONS_ON_ACCELERATORS = 2**40
# A container's limit, its statistics, and their line for memory that cannot be reclaimed; for cgroups 2 and 1.
_CGROUPS = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def _time_factor(problem: Problem, device: torch.device) -> int:
    work = math.prod(problem.score_shape) * (problem.head_dim + problem.v_dim)
    return 1 + work // _MULTIPLICATIONS_PER_TIMEOUT.get(device.type, _MULTIPLICATIONS_ON_ACCELERATORS)


def _huge_calls(setup: Setup) -> list[Case]:
    return [call for call in setup.case.calls() if call.problem.huge]


def why_it_cannot_fit(setup: Setup) -> str | None:
    for call in _huge_calls(setup):
        needed, free = (
            bytes_needed(call, unfused=setup.backend.is_unfused(call, setup.device)),
            free_bytes(setup.device),
        )
        if needed > free:
            return f"needs more memory than is free. About {needed / _GIGABYTE:.0f} GB, of {free / _GIGABYTE:.0f}"
    return None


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
    if hasattr(module := device_module(device.type), "mem_get_info"):  # The CPU and MPS have the host's memory.
        module.empty_cache()
        return int(module.mem_get_info()[0])
    import psutil  # a GPU runner can do without it

    free = [int(psutil.virtual_memory().available)]
    for limit_file, statistics_file, used in _CGROUPS:
        if (_CGROUP_ROOT / limit_file).exists() and (
            limit := (_CGROUP_ROOT / limit_file).read_text().strip()
        ).isdigit():
            statistics = dict(map(str.split, (_CGROUP_ROOT / statistics_file).read_text().splitlines()))
            free.append(int(limit) - int(statistics.get(used, 0)))
    return min(free)


@contextlib.contextmanager
def room_for_huge_calls(setup: Setup) -> Iterator[None]:
    """Allows them more time. One that needs more memory than was foreseen gets an error, where Linux would kill it."""
    device = setup.device
    if factors := [_time_factor(call.problem, device) for call in _huge_calls(setup)]:
        setup.timer.allow(setup.backend.time_factor * max(factors))
    if not factors or device.type != "cpu" or sys.platform != "linux":
        yield
        return
    import psutil

    before = resource.getrlimit(resource.RLIMIT_DATA)
    limits = [psutil.Process().memory_info().data + free_bytes(device), *before]
    resource.setrlimit(resource.RLIMIT_DATA, (min(set(limits) - {resource.RLIM_INFINITY}), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
