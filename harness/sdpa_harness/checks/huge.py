"""Checks a call whose tensors are too large to copy, and makes sure first that it fits in memory.

Sampled rows are compared with the float64 reference. Three cheap tests cover all rows: every element is finite, dV sums
to the sum of grad_out, and V = 1 gives 1. Other tests would need a second set of outputs, or a copy of the inputs.
A budget is the error that rounding can explain.
"""

import contextlib
import itertools
import math
import resource
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import psutil
import torch
from torch import Tensor

from sdpa_cases import Case
from sdpa_cases.layouts import element_bytes
from sdpa_cases.values import RowTable, chunks
from sdpa_harness.backends import Declined
from sdpa_harness.checks.calls import Caller, MalformedOutput, Progress, Setup
from sdpa_harness.checks.invariants import DV_SUM, WEIGHTS_SUM
from sdpa_harness.devices import device_module
from sdpa_harness.oracle.bits import index_of_largest
from sdpa_harness.oracle.budget import MARGIN, ROWS_PER_ROUNDING, unbiased
from sdpa_harness.oracle.compare import Oracle, compare, format_number, in_context
from sdpa_harness.oracle.conventions import Precision
from sdpa_harness.results.records import Finding

_SAMPLES_PER_DIM = 4  # The samples are evenly spaced, with the first and last among them.
_ALL_ROWS_UP_TO = 64
_GRID_EDGES = (2**16 - 1, 2**16)  # A GPU's launch grid has at most 65,535 blocks along y and z.
_INDEX_EDGES = (2**31, 2**32)  # A 32-bit offset overflows here.

_GIGABYTE = 2**30
_HARNESS_BYTES = 2 * _GIGABYTE  # This is for the sampled reference, and for pieces of tensors in float64.
# For cgroups v2 and v1: the file of the memory limit, the file of statistics, and its key for unreclaimable memory.
_CGROUPS = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "total_rss"),
)


def check_huge(setup: Setup, progress: Progress) -> None:
    """Stops at the first test that fails. It overwrites grad_out and V, since copies would not fit."""
    caller, result = Caller(setup), progress.result
    writes = caller.first_call(progress)
    if "out" not in result.outputs:
        return
    outputs, _ = caller.inspect(progress, writes)
    result.outputs.clear()  # Later calls need the memory.
    if progress.findings:
        return
    _, rows = samples(setup.case)
    # dK and dV sum over all rows, so they need a second backward in which only the sampled rows count.
    postponed = outputs.keys() & {"dk", "dv"} if len(rows) < caller.problem.q_len else set()
    findings, ratio = _compare_samples(caller, {name: outputs[name] for name in outputs if name not in postponed})
    findings = findings or _nonfinite(outputs) or _dv_sum(caller, outputs.get("dv"))
    outputs.clear()
    try:
        if postponed and not findings:
            for before, after in itertools.pairwise([-1, *rows, caller.problem.q_len]):
                caller.inputs.views["grad_out"][:, :, before + 1 : after] = 0
            findings, second_ratio = _compare_samples(caller, caller.call_again(backward=True))
            ratio = max(ratio, second_ratio)
        progress.ratio = ratio
        progress.findings += findings or _weights_sum(caller)
    except MalformedOutput as later:
        progress.findings.append(later.finding)
    except Declined as refusal:  # Only these calls test the rows that were not sampled, so a pass needs them.
        result.declined = str(refusal)


def samples(case: Case) -> tuple[list[tuple[int, int]], list[int]]:
    """Chooses (batch, KV head) pairs and rows: the ends, and either side of where a grid or an index overflows."""
    problem = case.problem
    batch, heads, rows, _ = problem.score_shape
    spaced = [np.linspace(0, size - 1, _SAMPLES_PER_DIM).astype(int).tolist() for size in (batch, heads, rows)]
    places = [*zip(*spaced, strict=True), (0, heads - 1, rows - 2), (batch - 1, 0, 1)]
    for edge in _GRID_EDGES:
        places += [(edge, 0, 0), (0, edge, 0), (0, 0, edge), (*divmod(edge, heads), 0)]
    for width, edge in itertools.product((problem.head_dim, problem.v_dim, problem.kv_len), _INDEX_EDGES):
        for row in (edge // width - 1, edge // width, edge // width + 1):
            places.append((*divmod(row // rows, heads), row % rows))
    places = [(item, head, row) for item, head, row in places if item < batch and head < heads and 0 <= row < rows]
    group = heads // problem.kv_heads
    chosen_rows = range(rows) if rows <= _ALL_ROWS_UP_TO else {row for _, _, row in places}
    return sorted({(item, head // group) for item, head, _ in places}), sorted(chosen_rows)


def _compare_samples(caller: Caller, outputs: Mapping[str, Tensor]) -> tuple[list[Finding], float]:
    """Returns the first finding in each tensor, and the largest ratio of error to budget."""
    problem, (sampled_heads, rows) = caller.problem, samples(caller.setup.case)
    group, keys, row_indices = problem.heads // problem.kv_heads, np.arange(problem.kv_len), np.array(rows)
    tables = {tensor: RowTable(problem, tensor) for tensor in problem.tensors}
    # Each part is the sampled rows of one group of heads, against all of its keys. Causality becomes a mask.
    part = replace(problem, batch=1, heads=group, kv_heads=1, q_len=len(rows), causal=False)
    conventions, ratio = replace(caller.conventions, causal="top_left"), 0.0
    findings: dict[str | None, Finding] = {}
    for item, kv_head in sampled_heads:
        heads = slice(kv_head * group, (kv_head + 1) * group)
        by_query = np.ix_(np.array([item]), np.arange(heads.start, heads.stop), row_indices)
        by_key = np.ix_(np.array([item]), np.array([kv_head]), keys)
        given = {name: table.rows(*(by_key if name in ("k", "v") else by_query)) for name, table in tables.items()}
        if problem.causal:
            given["mask"] = torch.from_numpy(keys <= row_indices[:, None] + _causal_offset(caller))
        found = {
            name: whole[item, kv_head][None, None] if name in ("dk", "dv") else whole[item, heads, rows][None]
            for name, whole in outputs.items()
        }
        verdict = Oracle(part, caller.setup.device, given=given).judge(found, conventions, aggregates=False)
        ratio = max(ratio, verdict.ratio)
        for finding in verdict.findings:
            _, head, row, column = finding.index or (0, 0, 0, 0)
            head, row = (kv_head, row) if finding.tensor in ("dk", "dv") else (heads.start + head, rows[row])
            findings.setdefault(finding.tensor, _at_index(finding, (item, head, row, column)))
    return list(findings.values()), ratio


def _causal_offset(caller: Caller) -> int:
    """Returns the last key that the first row sees in a causal call. Below 0, some rows see no key."""
    problem = caller.problem
    return problem.kv_len - problem.q_len if problem.causal and caller.conventions.causal == "bottom_right" else 0


def _nonfinite(outputs: Mapping[str, Tensor]) -> list[Finding]:
    for name, found in outputs.items():
        for piece in chunks(found.shape):
            if not found[piece].isfinite().all():
                index = _index_in_whole(index_of_largest(~found[piece].isfinite()), piece)
                message = f"{name}{list(index)} is {format_number(float(found[index]))}"
                return [Finding("nonfinite", message, name, index)]
    return []


def _weights_sum(caller: Caller) -> list[Finding]:
    if _causal_offset(caller) < 0:
        return []
    problem, precision = caller.problem, Precision.of(caller.problem, caller.conventions)
    caller.inputs.views["v"].fill_(1)
    out, one = caller.forward(), torch.ones((), dtype=torch.float64)
    # Every weight and both roundings of the output may err in the same direction.
    budget = MARGIN * math.sqrt(3) * precision.unit + 2 * precision.sum_error(problem.kv_len)
    budget += 2 * problem.kv_len * (precision.operand_underflow + precision.floor)
    for piece in chunks(out.shape):
        is_close = ((out[piece] - 1).abs() <= budget).all()  # This spares most pieces a copy in float64.
        if not is_close and (finding := _compare_piece("out", out[piece], one, budget * one, piece)):
            return [in_context(finding, WEIGHTS_SUM, "weights_sum")]
    return []


def _dv_sum(caller: Caller, dv: Tensor | None) -> list[Finding]:
    if dv is None or _causal_offset(caller) < 0:
        return []
    problem, precision = caller.problem, Precision.of(caller.problem, caller.conventions)
    group = problem.heads // problem.kv_heads
    grad_out = torch.unflatten(caller.inputs.views["grad_out"], 1, (problem.kv_heads, -1))
    roundings = group * -(-problem.q_len // ROWS_PER_ROUNDING)
    # The backward's recomputed weights inherit the errors of the scores and log-sum-exp, which grow with the scale.
    spread = 1 + abs(problem.effective_scale) * math.sqrt(problem.head_dim)
    weight = 2 * spread * precision.unit + precision.sum_error(problem.kv_len + problem.q_len * group)
    length = max(problem.kv_len, problem.q_len * group)
    for piece in chunks((*dv.shape[:2], length, problem.v_dim), whole_heads=True):
        found, given = dv[piece].cpu().double(), grad_out[piece].flatten(2, 3).cpu().double()
        squares = given.square().sum(2, keepdim=True)
        rounding = roundings * precision.unit**2 * (found.square().sum(2, keepdim=True) + squares)
        underflow = precision.underflow * roundings + precision.operand_underflow * squares.sqrt()
        budget = MARGIN * (rounding + weight**2 * squares).sqrt() + 2 * problem.kv_len * underflow
        if finding := _compare_piece("dv", found.sum(2, keepdim=True), given.sum(2, keepdim=True), budget, piece):
            return [in_context(finding, DV_SUM, "dv_sum")]
    return []


def _compare_piece(name: str, found: Tensor, value: Tensor, budget: Tensor, piece: tuple[slice, ...]) -> Finding | None:
    finding = compare(name, found, unbiased(value, torch.zeros_like(budget), budget)).finding
    return _at_index(finding, _index_in_whole(finding.index or (), piece)) if finding else None


def _index_in_whole(index: tuple[int, ...], piece: tuple[slice, ...]) -> tuple[int, ...]:
    return tuple(at + start for at, start in itertools.zip_longest(index, (part.start for part in piece), fillvalue=0))


def _at_index(finding: Finding, index: tuple[int, ...]) -> Finding:
    """Gives the finding its index in the whole tensor, in place of that in the part that was compared."""
    message = finding.message.replace(str(list(finding.index or ())), str(list(index)), 1)
    message = message.replace("elements are", "compared elements are")
    return msgspec.structs.replace(finding, index=index, shape=None, where=[], picture=None, message=message)


def why_it_cannot_fit(setup: Setup) -> str | None:
    """On a CPU, merely trying a call that does not fit can get the process killed."""
    for call in (call for call in setup.case.calls() if call.problem.huge):
        needed = bytes_needed(call, unfused=setup.backend.is_unfused(call, setup.device))
        free = free_bytes(setup.device)
        if needed > free:
            return f"needs more memory than is free. About {needed / _GIGABYTE:.0f} GB, of {free / _GIGABYTE:.0f}"
    return None


def bytes_needed(case: Case, *, unfused: bool) -> int:
    problem, placements = case.problem, case.placements()
    size, work = element_bytes(problem, "q"), max(4, element_bytes(problem, "q"))
    elements = {tensor: math.prod(problem.shape(tensor)) for tensor in ("q", "k", "v", "grad_out")}
    buffers = {each.shared or name: each.extent * element_bytes(problem, name) for name, each in placements.items()}
    qkv = elements["q"] + elements["k"] + elements["v"]
    total = _HARNESS_BYTES + sum(buffers.values()) + size * elements["grad_out"]
    if any(layout != "contiguous" for layout in vars(case.layouts).values()):
        total += size * qkv  # A kernel or a guard may copy Q, K and V.
    if problem.grads:
        total += (size + work) * qkv + size * elements["grad_out"]  # Float32 sums, and a copy of grad_out.
    if "mask" in placements:
        # The mask is made additive. GPU kernels then pad its rows, in another copy.
        total += math.prod(placements["mask"].shape) * (size + 1 if problem.mask_type == "bool" else size)
    if unfused:
        scores = math.prod(problem.score_shape)
        total += work * ((5 if problem.grads else 3) * scores + 2 * (qkv + elements["grad_out"]))
    return total


def free_bytes(device: torch.device) -> int:
    if hasattr(module := device_module(device.type), "mem_get_info"):  # The CPU and MPS have the host's memory.
        module.empty_cache()
        return int(module.mem_get_info()[0])
    free = [int(psutil.virtual_memory().available)]
    for limit_file, statistics_file, used in _CGROUPS:
        limit = Path(limit_file).read_text().strip() if Path(limit_file).exists() else ""
        if limit.isdigit():
            statistics = dict(map(str.split, Path(statistics_file).read_text().splitlines()))
            free.append(int(limit) - int(statistics.get(used, 0)))
    return min(free)


@contextlib.contextmanager
def room_for_huge_calls(setup: Setup) -> Iterator[None]:
    """Extends the timeout, and limits memory, so that a call that needs too much raises and is not killed by Linux."""
    device, problems = setup.device, [call.problem for call in setup.case.calls() if call.problem.huge]
    if problems:
        work = max(math.prod(each.score_shape) * (each.head_dim + each.v_dim) for each in problems)
        work_per_timeout = 2**32 if device.type == "cpu" else 2**40  # These are multiplications.
        setup.timer.allow(setup.backend.time_factor * (1 + work // work_per_timeout))
    if not problems or device.type != "cpu" or sys.platform != "linux":
        yield
        return
    before = resource.getrlimit(resource.RLIMIT_DATA)
    limits = [psutil.Process().memory_info().data + free_bytes(device), *before]
    resource.setrlimit(resource.RLIMIT_DATA, (min(set(limits) - {resource.RLIM_INFINITY}), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
