"""Runs experiments on one failure, to learn whether other cases fail in the same way.

Cuts a failing case down: first to a plain one that leaves room for experiments, then to the smallest.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Concatenate

from sdpa_cases import Case
from sdpa_cases.axes import AXES, TENSORS, Simplify
from sdpa_cases.kinds import requests
from sdpa_cases.kinds.packed import PackedProblem
from sdpa_cases.traits import has_independent_errors
from sdpa_cases.variation import changed
from sdpa_harness.checks.check import Check
from sdpa_harness.checks.setup import Setup
from sdpa_harness.results.failures import failure_of
from sdpa_harness.results.known_issues import mark_known
from sdpa_harness.results.records import FAILURES, Result
from sdpa_harness.runner.session import Session
from sdpa_harness.runner.worker import More, Worker
from sdpa_harness.workers.messages import Reply

STEADY_ATTEMPTS = 3
ATTEMPTS = 20
MAX_REPEATS = 30
# These kinds of values make a faint fault plain.
SHARP_VALUES = ("normal", "count", "offset", "large", "wide", "negative", "pick", "pair")
_FRESH_EVERY = 5  # One attempt in this many gets a fresh process.
_STATISTICAL = {"bias", "noise"}
_CLEAR_RATIO = 3
_NEAR_MISS = 0.75  # Correct kernels use less than this share of the error budget.


class Lab:
    def __init__(self, session: Session, worker: Worker, check: Check, seconds: float) -> None:
        self.session, self.worker, self.check = session, worker, check
        self.results: dict[Case, Result] = {}
        self.afresh = check.case.after is not None  # If a kernel remembers calls, each experiment gets a new process.
        self.rate = (0, 0)  # These are the numbers of failures and of attempts.
        self.least_ratio = 0.0  # A failure with a smaller error over budget does not count.
        self._deadline, self._repeats = time.monotonic() + seconds, 1
        self._first: Result | None = None

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    @property
    def is_flaky(self) -> bool:
        return self.rate[0] < self.rate[1]

    def run(self, check: Check, *, afresh: bool = False) -> Result:
        if afresh or self.afresh:
            self.worker.retire_process()
        result = self.worker.run(check)
        mark_known(result, self.session.plan.known_issues)
        return result

    def perform(
        self, function: Callable[Concatenate[Setup, More], Reply], case: Case, *args: More.args, **kwargs: More.kwargs
    ) -> Reply | None:
        """Calls the function in a fresh worker process. Returns None if that process was lost."""
        self.worker.retire_process()
        return self.worker.perform(replace(self.check, case=case), function, *args, **kwargs)

    def reproduce(self) -> Result:
        """Repeats the check to measure how often it fails. Returns its first failure, or else its last result."""
        attempts: list[Result] = []
        failures: list[Result] = []
        while len(attempts) < (STEADY_ATTEMPTS if failures == attempts else ATTEMPTS):
            attempts.append(self.run(self.check, afresh=len(attempts) % _FRESH_EVERY == 0))
            failures += [attempts[-1]] if attempts[-1].status in FAILURES else []
            if attempts[-1].status in ("unsupported", "out_of_memory") or self.out_of_time:
                break
        self.rate = len(failures), len(attempts)
        if not failures:
            return attempts[-1]
        if self.is_flaky:  # Each experiment is repeated until the fault would show 19 times in 20.
            self._repeats = min(MAX_REPEATS, math.ceil(math.log(0.05, 1 - len(failures) / len(attempts))))
        self._first = self.results[self.check.case] = failures[0]
        return failures[0]

    def is_alike(self, result: Result) -> bool:
        assert self._first
        if self.is_flaky and self._first.status == "fail":  # The kind of wrong answer varies by chance too.
            return result.status == "fail"
        return failure_of(result) == failure_of(self._first) and self._reached_the_same_kernel(result)

    def _reached_the_same_kernel(self, result: Result) -> bool:
        return bool(self._first and (self._first.kernel is None or result.kernel in (None, self._first.kernel)))

    def fails(self, case: Case | None) -> bool:
        if case is None or (case not in self.results and self.out_of_time):
            return False
        if case not in self.results:
            for _ in range(self._repeats):
                self.results[case] = self.run(replace(self.check, case=case))
                if self.results[case].status != "pass":
                    break
        result = self.results[case]
        return self.is_alike(result) and not 1 < (result.ratio or 0) < self.least_ratio

    @contextlib.contextmanager
    def keeping_it_clear(self) -> Iterator[None]:
        """Ignores faint failures in the block, since next to a case that barely fails any change seems to matter."""
        ratio = self.results[self.check.case].ratio or math.inf
        self.least_ratio = min(0.9 * ratio, _CLEAR_RATIO) if ratio > 1 else 0
        try:
            yield
        finally:
            self.least_ratio = 0

    @property
    def is_statistical(self) -> bool:
        """Whether it takes many elements to see the fault."""
        kinds = {each.kind for each in self.results[self.check.case].findings}
        return kinds <= {*_STATISTICAL, "dropout_rate", "dropout_correlated", "dropout_frozen"}

    def first_failing(self, cases: Iterable[Case | None]) -> Case | None:
        return next(filter(self.fails, cases), None)

    def failing_with_any_values(self, case: Case | None) -> Case | None:
        if case is None or self.fails(case):
            return case
        if case not in self.results or self.results[case].status != "pass" or case.problem.data:
            return None
        return self.first_failing(changed(case, values=values) for values in SHARP_VALUES)

    def is_clear(self, case: Case) -> bool:
        """Returns whether the case's pass shows that the fault is absent, and not just too faint to see."""
        result = self.results[case]
        assert self._first
        blind = {each.kind for each in self._first.findings} <= _STATISTICAL and not has_independent_errors(
            case.problem
        )
        near = (result.ratio or 0) > _NEAR_MISS
        return result.status == "pass" and self._reached_the_same_kernel(result) and not (blind or near)

    def on(self, case: Case) -> "Lab":
        """Returns a lab for another case, with the time that is left."""
        return Lab(self.session, self.worker, replace(self.check, case=case), self._deadline - time.monotonic())

    def start_over_afresh(self) -> None:
        """Forgets the experiments and gives each new one a fresh process, as earlier ones have affected later ones."""
        self.afresh, self.results = True, {self.check.case: self.results[self.check.case]}


Change = dict[str, Any]

# No size is 1 and no two are equal, so that every layout and every broadcast differs from the plain one.
ROOMY = {"batch": 2, "heads": 3, "q_len": 19, "kv_len": 40, "head_dim": 16}
_CHEAP_SCORES = 2**18
_SIMPLEST_FIRST = {
    name: (row.default, *row.simpler)
    for name, row in sorted(AXES.items(), key=lambda item: item[1].simplify)
    if row.simplify is not Simplify.NEVER
}
_SHARPENED = ("grads", "causal", "mask", "scale")  # These axes may do no more than make the fault visible.


def simplified(lab: Lab, case: Case) -> Case:
    """Returns the case without the axes that the failure does not need, at ordinary sizes where it allows them."""
    with lab.keeping_it_clear():
        return _until_stable(
            case, lambda each: _plainer_axes(lab, _roomy_sizes(lab, _fewer_calls(lab, _fewer_steps(lab, each))))
        )


def smallest(lab: Lab, case: Case) -> Case:
    def cut(each: Case) -> Case:
        each = _fewer_requests(lab, each)
        for axes in (("past", "kv_len"), ("past",), ("mask_keys",), ("block",), ("pad_tokens",), ("host_excess",)):
            each = least(lab, each, axes, 1)
        for axes in (("far",), ("left",), ("right",)):
            each = least(lab, each, axes, 1)
        for axes in (("batch",), ("heads",), ("kv_heads",), ("q_len", "kv_len"), ("q_len",), ("kv_len",)):
            each = least(lab, each, axes, 1)
        for axes in (("head_dim",), ("v_dim",)):
            each = least(lab, each, axes, 1)
        return _plainer_axes(lab, each)

    return _until_stable(case, cut)


def _until_stable(case: Case, step: Callable[[Case], Case]) -> Case:
    seen = set()
    while case not in seen:
        seen.add(case)
        case = step(case)
    return case


def _fewer_calls(lab: Lab, case: Case) -> Case:
    if case.after is None:
        return case
    earlier = [replace(call, after=None) for call in case.after.calls()]
    case = lab.first_failing(replace(case, after=after) for after in (None, *earlier)) or case
    lab.afresh = case.after is not None
    for axis, value in case.axes().items():
        if case.after and axis != "after" and (after := changed(case.after, **{axis: value})):
            case = lab.first_failing([replace(case, after=after)]) or case
    return case


def _steps(case: Case) -> requests.Steps:
    return case.problem.requests_by_step if isinstance(case.problem, PackedProblem) else ()


def without_a_step(case: Case) -> Iterator[Change]:
    steps = _steps(case) if case.problem.is_replay else ()
    return ({"requests": requests.written(steps[:at] + steps[at + 1 :])} for at in range(len(steps)))


def without_a_request(case: Case) -> Iterator[Change]:
    steps = _steps(case)
    places = range(case.problem.batch if steps and case.problem.batch > 1 else 0)
    return ({"requests": requests.written(step[:at] + step[at + 1 :] for step in steps)} for at in places)


def _fewer_steps(lab: Lab, case: Case) -> Case:
    return lab.first_failing(changed(case, **change) for change in without_a_step(case)) or case


def _fewer_requests(lab: Lab, case: Case) -> Case:
    return lab.first_failing(changed(case, **change) for change in without_a_request(case)) or case


def _plainer_axes(lab: Lab, case: Case) -> Case:
    for axis, values in _SIMPLEST_FIRST.items():
        now = case.axis(axis)
        for value in values[: values.index(now)] if now in values else values:
            plainer = changed(case, **{axis: value})
            sharpen = axis in _SHARPENED and value == values[0]
            if found := lab.failing_with_any_values(plainer) if sharpen else lab.first_failing([plainer]):
                case = found
                break
    for change in _plainer_together(case):
        case = lab.first_failing([changed(case, **change)]) or case
    return case


def _plainer_together(case: Case) -> Iterator[Change]:
    problem = case.problem
    yield {f"{tensor}_layout": "contiguous" for tensor in TENSORS}
    yield from ({"kv_heads": problem.heads}, {"v_dim": problem.head_dim}, {"values": "normal"})
    yield {"lengths": "none", "offset": ""}
    for tensor in ("q", "k", "v", "grad_out"):
        if len(repeats := problem.repeats(tensor)) > 1:
            yield from ({f"{tensor}_repeats": letter} for letter in repeats)


def _roomy_sizes(lab: Lab, case: Case) -> Case:
    grouped = case.problem.kv_heads != case.problem.heads
    for change in (ROOMY, *([{"heads": 4, "kv_heads": 2}] if grouped else [])):
        case = lab.first_failing([changed(case, **change)]) or case
    for axis, size in ROOMY.items():
        if axis != "heads" or not grouped:
            case = least(lab, case, (axis,), size)
    case = least(lab, case, ("q_len", "kv_len"), ROOMY["kv_len"])
    for axis, size in ROOMY.items():
        if case.axis(axis) < size and math.prod(case.problem.score_shape) < _CHEAP_SCORES:
            case = lab.first_failing([changed(case, **{axis: size})]) or case
    return case


def least(lab: Lab, case: Case, axes: tuple[str, ...], floor: int) -> Case:
    """Lower some sizes by the same amount, as far as the failure stays."""
    start = min(case.axis(axis) for axis in axes)

    def at(size: int) -> Case | None:
        return changed(case, **{axis: case.axis(axis) - start + size for axis in axes})

    # Bisection alone would miss a fault that needs a remainder.
    edges = {2**power + step for power in range(start.bit_length()) for step in (0, 1)}
    same_remainder = {start % 2**power + 2**power * step for power in range(3, start.bit_length()) for step in (0, 1)}
    sizes = sorted(size for size in {floor, 3, *edges, *same_remainder} if floor <= size < start)
    high = next((size for size in sizes if lab.fails(at(size))), start)
    low = max((size for size in sizes if size < high), default=high)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if lab.fails(at(middle)) else (middle, high)
    return at(high) or case
