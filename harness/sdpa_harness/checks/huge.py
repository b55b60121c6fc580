"""The memory and time that a huge case needs. On a CPU, merely trying one can get a process killed.

The check of a call whose tensors are too large to copy. It ends at the first thing that is wrong.

The verdict on a huge problem: the reference on sampled rows, and identities on all of them.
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
import torch
from torch import Tensor

from sdpa_cases import Case
from sdpa_cases.operands.huge_values import RowTable, pieces
from sdpa_cases.operands.layouts import element_bytes
from sdpa_cases.problem import Problem
from sdpa_harness.backends.base import Declined
from sdpa_harness.checks.calls import Setup, Subject
from sdpa_harness.checks.procedure import Procedure, Watch, left_out, wrong_kernel
from sdpa_harness.devices import device_module
from sdpa_harness.oracle.bits import watch_by_checksum
from sdpa_harness.oracle.budget import MARGIN, ROWS_PER_ROUNDING, Expected
from sdpa_harness.oracle.compare import Oracle, compare, index_of_largest, renamed
from sdpa_harness.oracle.reference import Interpretation
from sdpa_harness.results.records import Finding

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


class Huge(Procedure):
    repeatable = no_races = inference = no_shared_state = output_kept = left_out(
        "A second set of outputs would not fit in memory."
    )
    hidden_keys = nan_propagates = left_out("No copy of the inputs is kept, from which to restore them.")
    fair_dropout = left_out("These cases have no dropout.")

    def watch(self) -> Watch:
        return watch_by_checksum(self.caller.inputs)

    def judge(self) -> list[Finding]:
        self.answer.outputs.clear()  # Later calls need the room.
        if self.findings:
            return []
        self._examiner = Examiner(self.setup.case, self.caller.subject(), self.setup.device)
        findings = self._examiner.examine(self.outputs)
        self.ratio = self._examiner.ratio
        return findings

    @property
    def is_worth_calling_again(self) -> bool:
        return not self.findings

    def right_kernel(self) -> Finding | None:
        return wrong_kernel(self.setup.backend, self.answer)

    def dv_sum(self) -> Finding | None:
        return self._examiner.wrong_dv_sum

    def weights_sum(self) -> Finding | None:
        try:
            return next(filter(None, self._examiner.weight_sums()), None)
        except Declined as refusal:  # Only this call tests the rows that were not sampled, so a pass needs it.
            self.answer.declined = str(refusal)
            return None


_SPREAD = 4  # evenly spaced samples along a dim, the first and last among them
_ALL_ROWS_UP_TO = 64
_GRID_EDGES = (2**16 - 1, 2**16)
_INDEX_EDGES = (2**31, 2**32)


def samples(case: Case) -> tuple[list[tuple[int, int]], list[int]]:
    """Chooses (item, KV head) pairs and rows: the ends, and either side of where a grid or an index overflows."""
    problem = case.problem
    batch, heads, rows, _ = problem.score_shape
    spread = [np.linspace(0, size - 1, _SPREAD).astype(int).tolist() for size in (batch, heads, rows)]
    places = [*zip(*spread, strict=True), (0, heads - 1, rows - 2), (batch - 1, 0, 1)]
    for edge in _GRID_EDGES:
        places += [(edge, 0, 0), (0, edge, 0), (0, 0, edge), (*divmod(edge, heads), 0)]
    for width, edge in itertools.product((problem.head_dim, problem.v_dim, problem.kv_len), _INDEX_EDGES):
        for row in (edge // width - 1, edge // width, edge // width + 1):
            places.append((*divmod(row // rows, heads), row % rows))
    places = [(item, head, row) for item, head, row in places if item < batch and head < heads and 0 <= row < rows]
    group = heads // problem.kv_heads
    chosen_rows = range(rows) if rows <= _ALL_ROWS_UP_TO else {row for _, _, row in places}
    return sorted({(item, head // group) for item, head, _ in places}), sorted(chosen_rows)


class Examiner:
    """Judges a huge call. It leaves grad_out and V overwritten, since copies would not fit."""

    def __init__(self, case: Case, subject: Subject, device: torch.device) -> None:
        self._subject, self._problem, self._device = subject, case.problem, device
        self._heads, self._rows = samples(case)
        self._tables = {tensor: RowTable(case.problem, tensor) for tensor in case.problem.tensors}
        self._precision = Interpretation(subject.conventions).precision(case.problem)
        self._group = case.problem.heads // case.problem.kv_heads
        self.ratio = 0.0
        self.wrong_dv_sum: Finding | None = None  # It is found while dV is still at hand.

    def examine(self, outputs: dict[str, Tensor]) -> list[Finding]:
        """Empties `outputs`, to make room for those of further calls."""
        by_rows = len(self._rows) < self._problem.q_len
        left_for_later = outputs.keys() & {"dk", "dv"} if by_rows else set()
        findings = self._sampled({name: outputs[name] for name in outputs if name not in left_for_later})
        findings = findings or list(itertools.islice(filter(None, itertools.starmap(_nonfinite, outputs.items())), 1))
        if "dv" in outputs and not findings:
            self.wrong_dv_sum = next(filter(None, self._dv_sums(outputs["dv"])), None)
        outputs.clear()
        if left_for_later and not (findings or self.wrong_dv_sum):
            self._silence_other_rows()
            findings = self._sampled(self._subject.call(backward=True))
        return findings

    def _silence_other_rows(self) -> None:
        """With grad_out zero elsewhere, dK and dV are those of the sampled rows alone."""
        grad_out = self._subject.inputs.views["grad_out"]
        for before, after in itertools.pairwise([-1, *self._rows, self._problem.q_len]):
            grad_out[:, :, before + 1 : after] = 0

    def _sampled(self, outputs: Mapping[str, Tensor]) -> list[Finding]:
        findings: dict[str | None, Finding] = {}
        for item, kv_head in self._heads:
            heads = slice(kv_head * self._group, (kv_head + 1) * self._group)
            parts = {
                name: found[item, kv_head][None, None] if name in ("dk", "dv") else found[item, heads, self._rows][None]
                for name, found in outputs.items()
            }
            conventions = replace(self._subject.conventions, causal="top_left")
            verdict = self._oracle(item, kv_head).judge(parts, conventions, aggregates=False)
            self.ratio = max(self.ratio, verdict.ratio)
            for finding in verdict.findings:
                _, head, row, column = finding.index or (0, 0, 0, 0)
                by_key = finding.tensor in ("dk", "dv")
                index = (item, kv_head, row, column) if by_key else (item, heads.start + head, self._rows[row], column)
                findings.setdefault(finding.tensor, _moved(finding, index))
        return list(findings.values())

    def _oracle(self, item: int, kv_head: int) -> Oracle:
        """Makes an oracle for the sampled rows of one group of heads, against all of its keys."""
        problem, rows, keys = self._problem, np.array(self._rows), np.arange(self._problem.kv_len)
        by_query = np.ix_(np.array([item]), np.arange(self._group) + kv_head * self._group, rows)
        by_key = np.ix_(np.array([item]), np.array([kv_head]), keys)
        given = {
            name: table.rows(*(by_key if name in ("k", "v") else by_query)) for name, table in self._tables.items()
        }
        part = replace(problem, batch=1, heads=self._group, kv_heads=1, q_len=len(rows), causal=False)
        if problem.causal:
            shift = problem.kv_len - problem.q_len if self._subject.conventions.causal == "bottom_right" else 0
            given["mask"] = torch.from_numpy(keys <= rows[:, None] + shift)
        return Oracle(part, self._device, given=given)

    def weight_sums(self) -> Iterator[Finding | None]:
        problem, precision = self._problem, self._precision
        if problem.causal and self._subject.conventions.causal == "bottom_right" and problem.q_len > problem.kv_len:
            return  # some rows see no key
        self._subject.inputs.views["v"].fill_(1)
        out = self._subject.forward()
        # Every weight and both roundings of the output may err in the same direction.
        budget = MARGIN * math.sqrt(3) * precision.unit + 2 * precision.sum_error(problem.kv_len)
        budget += 2 * problem.kv_len * (precision.operand_underflow + precision.floor)
        for piece in pieces(out.shape):
            if not ((out[piece] - 1).abs() <= budget).all():
                one = torch.ones((), dtype=torch.float64)
                finding = _in_piece("out", out[piece], one, budget * one, piece)
                yield finding and renamed(finding, "weights_sum", "with V = 1, which gives the sum of a row's weights")

    def _dv_sums(self, dv: Tensor) -> Iterator[Finding | None]:
        problem, precision = self._problem, self._precision
        if problem.causal and self._subject.conventions.causal == "bottom_right" and problem.q_len > problem.kv_len:
            return
        grad_out = torch.unflatten(self._subject.inputs.views["grad_out"], 1, (problem.kv_heads, -1))
        roundings = self._group * -(-problem.q_len // ROWS_PER_ROUNDING)
        # A row's rebuilt weights are off by the noise of its scores and log-sum-exp, whose spread grows with the scale.
        spread = 1 + abs(problem.effective_scale) * math.sqrt(problem.head_dim)
        weight = 2 * spread * precision.unit + precision.sum_error(problem.kv_len + problem.q_len * self._group)
        length = max(problem.kv_len, problem.q_len * self._group)
        for piece in pieces((*dv.shape[:2], length, problem.v_dim), whole_heads=True):
            found, given = dv[piece].cpu().double(), grad_out[piece].flatten(2, 3).cpu().double()
            squares = given.square().sum(2, keepdim=True)
            rounding = roundings * precision.unit**2 * (found.square().sum(2, keepdim=True) + squares)
            underflow = (
                2 * problem.kv_len * (precision.underflow * roundings + precision.operand_underflow * squares.sqrt())
            )
            budget = MARGIN * (rounding + weight**2 * squares).sqrt() + underflow
            finding = _in_piece("dv", found.sum(2, keepdim=True), given.sum(2, keepdim=True), budget, piece)
            yield finding and renamed(finding, "dv_sum", "summed over the keys, which gives the sum of grad_out")


def _nonfinite(name: str, found: Tensor) -> Finding | None:
    for piece in pieces(found.shape):
        if not found[piece].isfinite().all():
            index = _from_corner(index_of_largest(~found[piece].isfinite()), piece)
            return Finding("nonfinite", f"{name}{list(index)} is {float(found[index])}", name, index)
    return None


def _in_piece(name: str, found: Tensor, value: Tensor, budget: Tensor, piece: tuple[slice, ...]) -> Finding | None:
    nothing = torch.zeros_like(budget)
    finding = compare(name, found, Expected(value, nothing, budget, nothing)).finding
    return finding and _moved(finding, _from_corner(finding.index or (), piece))


def _from_corner(index: tuple[int, ...], piece: tuple[slice, ...]) -> tuple[int, ...]:
    return tuple(at + start for at, start in itertools.zip_longest(index, (part.start for part in piece), fillvalue=0))


def _moved(finding: Finding, index: tuple[int, ...]) -> Finding:
    """Gives the finding its index in the whole tensor, in place of that in the part that was judged."""
    message = finding.message.replace(str(list(finding.index or ())), str(list(index)), 1)
    message = message.replace("elements are", "judged here are")
    return msgspec.structs.replace(finding, index=index, shape=None, where=[], picture=None, message=message)
