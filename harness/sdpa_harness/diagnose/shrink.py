"""Shrinks a failing case by rerunning it with changes: first to few options at moderate sizes, then to minimal sizes.

An axis is one parameter of a case. The budget is the error that rounding can explain, and a ratio is error / budget.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Concatenate

from sdpa_cases import Case, packed
from sdpa_cases.axes import AXES, TENSORS, Simplify
from sdpa_cases.case import changed
from sdpa_cases.facts import has_independent_errors, packed_steps
from sdpa_harness.checks.calls import Setup
from sdpa_harness.checks.check import Check
from sdpa_harness.results.failures import failure_of
from sdpa_harness.results.known_issues import mark_known
from sdpa_harness.results.records import FAILURES, Result
from sdpa_harness.runner.channel import Reply
from sdpa_harness.runner.session import Session
from sdpa_harness.runner.worker import More, Worker

Change = dict[str, Any]

_ATTEMPTS_IF_ALL_FAIL = 3
_MAX_ATTEMPTS = 20
_MAX_REPEATS = 30
_RESTART_EVERY = 5  # One attempt in this many gets a fresh process.
# These kinds of values make a small error large.
_REVEALING_VALUES = ("normal", "count", "offset", "large", "wide", "negative", "pick", "pair")
_REVEALING_AXES = ("grads", "causal", "mask", "scale")  # These axes may only expose a fault, and not cause it.
_CLEAR_FAILURE_RATIO = 3  # An error of this many times the budget is clearly a failure.
_MAX_PASSING_RATIO = 0.75  # Correct kernels use less than this share of the error budget.
# No size is 1 and no two are equal, so that every layout and every broadcast differs from a contiguous tensor.
_MODERATE_SIZES = {"batch": 2, "heads": 3, "q_len": 19, "kv_len": 40, "head_dim": 16}
_MAX_SCORES_TO_GROW = 2**18
_SIMPLEST_FIRST = {
    name: (row.default, *row.simpler)
    for name, row in sorted(AXES.items(), key=lambda item: item[1].simplify)
    if row.simplify is not Simplify.NEVER
}
_LOWERED_SIZES = (  # The sizes of one entry are lowered together.
    *("past kv_len", "past", "mask_keys", "block", "pad_tokens", "host_excess", "far", "left", "right"),
    *("batch", "heads", "kv_heads", "q_len kv_len", "q_len", "kv_len", "head_dim", "v_dim"),
)


class Experiments:
    """Runs one failing check on other cases, to learn whether they fail in the same way. Call `reproduce` first."""

    original: Result  # `reproduce` sets this to the first failure of the check itself.

    def __init__(self, session: Session, worker: Worker, check: Check, seconds: float) -> None:
        self.session, self.worker, self.check = session, worker, check
        self.results: dict[Case, Result] = {}
        self.always_restart = check.case.after is not None  # A kernel that remembers calls needs a new process.
        self.rate = (0, 0)  # These are the numbers of failures and of attempts.
        self.min_ratio = 0.0  # A failure whose error is a smaller multiple of the budget does not count.
        self._deadline, self._repeats = time.monotonic() + seconds, 1

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    @property
    def is_flaky(self) -> bool:
        return self.rate[0] < self.rate[1]

    def found_only(self, *kinds: str) -> bool:
        """Returns whether the original failure has only findings of these kinds."""
        return all(finding.kind in kinds for finding in self.original.findings)

    def run(self, check: Check, *, restart: bool = False) -> Result:
        if restart or self.always_restart:
            self.worker.restart()
        result = self.worker.run(check)
        mark_known(result, self.session.plan.known_issues)
        return result

    def call_in_worker(
        self, function: Callable[Concatenate[Setup, More], Reply], case: Case, *args: More.args, **kwargs: More.kwargs
    ) -> Reply | None:
        """Calls the function in a fresh worker process. Returns None if that process died or hung."""
        self.worker.restart()
        return self.worker.call_in_worker(replace(self.check, case=case), function, *args, **kwargs)

    def reproduce(self) -> Result:
        """Repeats the check to measure how often it fails. Returns its first failure, or else its last result."""
        failures, attempts = list[Result](), 0
        while attempts < (_ATTEMPTS_IF_ALL_FAIL if len(failures) == attempts else _MAX_ATTEMPTS):
            result = self.run(self.check, restart=attempts % _RESTART_EVERY == 0)
            attempts += 1
            if result.status in FAILURES:
                failures.append(result)
            if result.status in ("unsupported", "out_of_memory") or self.out_of_time:
                break
        self.rate = len(failures), attempts
        if not failures:
            return result
        if self.is_flaky:  # Each experiment is repeated until the fault would show 19 times in 20.
            self._repeats = min(_MAX_REPEATS, math.ceil(math.log(0.05, 1 - len(failures) / attempts)))
        self.original = self.results[self.check.case] = failures[0]
        return failures[0]

    def is_same_failure(self, result: Result) -> bool:
        """Returns whether the result is the same failure as the original."""
        if self.is_flaky and self.original.status == "fail":  # The kind of wrong answer varies by chance too.
            return result.status == "fail"
        return failure_of(result) == failure_of(self.original) and self._reached_the_same_kernel(result)

    def _reached_the_same_kernel(self, result: Result) -> bool:
        return self.original.kernel is None or result.kernel in (None, self.original.kernel)

    def fails(self, case: Case | None) -> bool:
        if case is None or (case not in self.results and self.out_of_time):
            return False
        if case not in self.results:
            for _ in range(self._repeats):
                self.results[case] = self.run(replace(self.check, case=case))
                if self.results[case].status != "pass":
                    break
        result = self.results[case]
        return self.is_same_failure(result) and not 1 < (result.ratio or 0) < self.min_ratio

    def passes_with_margin(self, case: Case) -> bool:
        """Returns whether the case passes because the fault is absent, and not because it is too small to see."""
        if self.fails(case) or case not in self.results:
            return False
        result = self.results[case]
        if self.found_only("bias", "noise") and not has_independent_errors(case.problem):
            return False  # The statistical tests for bias and noise are skipped on such a case.
        return (
            result.status == "pass"
            and self._reached_the_same_kernel(result)
            and (result.ratio or 0) <= _MAX_PASSING_RATIO
        )

    def first_failing(self, cases: Iterable[Case | None]) -> Case | None:
        return next(filter(self.fails, cases), None)

    def apply_if_failing(self, case: Case, *changes: Change) -> Case:
        """Returns the case with the first of these changes that keeps the failure, or else as it is."""
        return self.first_failing(changed(case, **change) for change in changes) or case

    def failing_with_any_values(self, case: Case | None) -> Case | None:
        if case is None or self.fails(case):
            return case
        if case not in self.results or self.results[case].status != "pass" or case.problem.data:
            return None
        return self.first_failing(changed(case, values=values) for values in _REVEALING_VALUES)

    def for_case(self, case: Case) -> "Experiments":
        """Returns new experiments on another case, with the time that is left. A patch has already shaped that call."""
        check = replace(self.check, case=case, guard=None if self.check.patch else self.check.guard)
        return Experiments(self.session, self.worker, check, self._deadline - time.monotonic())


def simplified(experiments: Experiments, case: Case) -> Case:
    """Returns the case without the axes that the failure does not need, at moderate sizes if it still fails there."""
    # Next to a case that barely fails, any change would seem to matter. So such failures do not count here.
    ratio = experiments.original.ratio or math.inf
    experiments.min_ratio = min(0.9 * ratio, _CLEAR_FAILURE_RATIO) if ratio > 1 else 0
    seen = set()
    while case not in seen:
        seen.add(case)
        case = experiments.apply_if_failing(case, *without_a_step(case))
        for simplify in (_drop_earlier_calls, _use_moderate_sizes, _simplify_axes):
            case = simplify(experiments, case)
    experiments.min_ratio = 0
    return case


def smallest(experiments: Experiments, case: Case) -> Case:
    """Returns the case with the fewest packed requests and the smallest sizes that still fail."""
    seen = set()
    while case not in seen:
        seen.add(case)
        case = experiments.apply_if_failing(case, *without_a_request(case))
        for axes in _LOWERED_SIZES:
            case = _lower_sizes(experiments, case, axes.split(), 1)
        case = _simplify_axes(experiments, case)
    return case


def without_a_step(case: Case) -> Iterator[Change]:
    if len(steps := packed_steps(case)) > 1:
        for at in range(len(steps)):
            yield {"requests": packed.format_requests(steps[:at] + steps[at + 1 :])}


def without_a_request(case: Case) -> Iterator[Change]:
    if (steps := packed_steps(case)) and case.problem.batch > 1:
        for at in range(case.problem.batch):
            yield {"requests": packed.format_requests(step[:at] + step[at + 1 :] for step in steps)}


def _drop_earlier_calls(experiments: Experiments, case: Case) -> Case:
    """Keeps at most one earlier call if that is enough, and makes that call as similar to the last as possible."""
    if case.after is None:
        return case
    earlier = [replace(call, after=None) for call in case.after.calls()]
    case = experiments.first_failing(replace(case, after=after) for after in (None, *earlier)) or case
    experiments.always_restart = case.after is not None
    for axis, value in case.axes().items():
        if case.after and axis != "after" and (after := changed(case.after, **{axis: value})):
            case = experiments.first_failing([replace(case, after=after)]) or case
    return case


def _simplify_axes(experiments: Experiments, case: Case) -> Case:
    for axis, values in _SIMPLEST_FIRST.items():
        now = case.axis(axis)
        for value in values[: values.index(now)] if now in values else values:
            simpler = changed(case, **{axis: value})
            if axis in _REVEALING_AXES and value == values[0]:
                simpler = experiments.failing_with_any_values(simpler)
            if simpler and experiments.fails(simpler):
                case = simpler
                break
    changes: list[Change] = [{f"{tensor}_layout": "contiguous" for tensor in TENSORS}]
    changes += [{"kv_heads": case.problem.heads}, {"v_dim": case.problem.head_dim}, {"values": "normal"}]
    changes.append({"lengths": "none", "offset": ""})
    for tensor in TENSORS:
        changes += [{f"{tensor}_repeats": letter} for letter in case.problem.repeats(tensor)]
    for change in changes:
        case = experiments.apply_if_failing(case, change)
    return case


def _use_moderate_sizes(experiments: Experiments, case: Case) -> Case:
    grouped = case.problem.kv_heads != case.problem.heads
    case = experiments.apply_if_failing(case, _MODERATE_SIZES)
    if grouped:
        case = experiments.apply_if_failing(case, {"heads": 4, "kv_heads": 2})
    for axis, size in _MODERATE_SIZES.items():
        if axis != "heads" or not grouped:
            case = _lower_sizes(experiments, case, [axis], size)
    case = _lower_sizes(experiments, case, ["q_len", "kv_len"], _MODERATE_SIZES["kv_len"])
    for axis, size in _MODERATE_SIZES.items():
        if case.axis(axis) < size and math.prod(case.problem.score_shape) < _MAX_SCORES_TO_GROW:
            case = experiments.apply_if_failing(case, {axis: size})
    return case


def _lower_sizes(experiments: Experiments, case: Case, axes: list[str], floor: int) -> Case:
    """Lowers some sizes by the same amount, for as long as the case still fails."""
    start = min(case.axis(axis) for axis in axes)

    def at(size: int) -> Case | None:
        return changed(case, **{axis: case.axis(axis) - start + size for axis in axes})

    # Bisection alone would miss a fault that shows only at some remainders modulo a tile size.
    near_powers_of_two = {2**power + step for power in range(start.bit_length()) for step in (0, 1)}
    same_remainder = {start % 2**power + 2**power * step for power in range(3, start.bit_length()) for step in (0, 1)}
    sizes = sorted(size for size in {floor, 3, *near_powers_of_two, *same_remainder} if floor <= size < start)
    failing = next((size for size in sizes if experiments.fails(at(size))), start)
    passing = max((size for size in sizes if size < failing), default=failing)
    return at(bisect(failing, passing, lambda size: experiments.fails(at(size)))) or case


def bisect(failing: int, passing: int, fails: Callable[[int], bool]) -> int:
    """Bisects between a failing and a passing size. Returns a failing size that is adjacent to a passing size."""
    while abs(failing - passing) > 1:
        middle = (failing + passing) // 2
        failing, passing = (middle, passing) if fails(middle) else (failing, middle)
    return failing
