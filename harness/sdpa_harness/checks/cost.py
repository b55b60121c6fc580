"""Measures the memory that a guard (a workaround that wraps SDPA) adds to an attention call and, if asked, the time.

A patch can act anywhere in a model, so its cost is that of a whole run.
"""

import contextlib
import functools
import operator
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from sdpa_cases.problem import Problem
from sdpa_harness.backends import CallResult, Declined, SdpaBackend
from sdpa_harness.backends.torch_kernels import ModeWithoutDynamo
from sdpa_harness.capturing.intercept import Call, intercepting
from sdpa_harness.checks.calls import Setup, as_kernel, ignoring_exceptions
from sdpa_harness.checks.model import as_shipped, case_of_call, reference_of, visit_calls
from sdpa_harness.checks.model_calls import backend_for_call
from sdpa_harness.devices import synchronize
from sdpa_harness.guards.built_in import Attention
from sdpa_harness.models.isolation import compiling, original_torch
from sdpa_harness.models.on_math import on_math
from sdpa_harness.models.reference import Reference
from sdpa_harness.results.records import Cost

_MIN_ROUNDS, _MAX_ROUNDS, _MODEL_ROUNDS = 3, 7, 5
_DRIFT = 0.1  # A machine's speed can change by this share between two series of runs.
_ENOUGH_SECONDS = 0.02  # Rounds beyond the minimum are made only for calls so quick that all rounds take less.


def measure_cost(setup: Setup, *, timed: bool) -> Cost | None:
    """Returns the guard's cost on the check's case. This is a separate step: the unguarded kernel may crash."""
    backend, guard, problem = setup.backend, setup.guard, setup.case.problem
    if setup.check.patch:
        return None if backend.always_interprets else _cost_of_patch(setup)
    if not guard or not isinstance(backend, SdpaBackend) or problem.invalid != "none":
        return None
    if problem.mask_type == "causal_bias":  # In torch 2.4, reading any attribute of such a mask raises.
        return None
    costs: list[Cost] = []

    def measure(call: Call, called: Problem, **per_head: Tensor) -> None:
        if backend.support.first_unsupported(called):
            return
        call = call.mapped(lambda tensor: tensor.detach().requires_grad_() if tensor.requires_grad else tensor)
        # A call that raises or is declined gets no cost. The checks report it.
        with ignoring_exceptions(), as_kernel(CallResult(), setup), backend.uninstrumented(called) as uninstrumented:
            bare = functools.partial(uninstrumented, **per_head)
            traced = bare if backend.is_plain_sdpa else _without_dispatch_modes(bare)
            bare_peak = _peak_bytes(setup, call, traced)  # These two calls are also the warm-up.
            added_bytes = _peak_bytes(setup, call, guard(traced)) - bare_peak
            cost = Cost(calls=1, seconds=0.0, added_seconds=0.0, added_bytes=added_bytes)
            if timed:
                _add_times(cost, functools.partial(_time_call, setup, call), bare, guard(bare))
            costs.append(cost)

    def measure_models_call(call: Call) -> None:
        if case := case_of_call(call):
            measure(call, case.problem)

    if problem.is_model:
        visit_calls(reference_of(setup).model, measure_models_call)
    else:
        inputs = setup.case.inputs(setup.device)
        measure(Call(inputs.q, inputs.k, inputs.v, inputs.options), problem, **inputs.per_head)
    return Cost.total(costs)


def _cost_of_patch(setup: Setup) -> Cost | None:
    """A patch cannot be undone, so the runs cannot alternate. The range spans their timings, and any drift."""
    with ignoring_exceptions():
        off, bare_peak = _measure_model(setup, reference := reference_of(setup))
        with as_shipped(setup):
            on, peak = _measure_model(setup, reference)
        drift = _DRIFT * min(off)
        added_range = (round(min(on) - max(off) - drift, 7), round(max(on) - min(off) + drift, 7))
        times = {"seconds": round(min(off), 7), "added_seconds": round(min(on) - min(off), 7)}
        return Cost(calls=1, **times, added_bytes=peak - bare_peak, added_range=added_range)
    return None


def _measure_model(setup: Setup, reference: Reference) -> tuple[list[float], int]:
    """Returns the seconds of several runs on the backend, and the peak bytes of one."""
    backend, seconds, allocations = setup.backend, list[float](), _Allocations()
    assert isinstance(backend, SdpaBackend)

    def attend(call: Call) -> Tensor:
        setup.timer.start_call()
        attention = backend_for_call(backend, reference).attention(CallResult(records_kernel=False), Problem())
        with contextlib.suppress(Declined), original_torch(), compiling(is_allowed=True):
            case = None if backend.is_plain_sdpa else case_of_call(call)
            if not (case and backend.support.first_unsupported_in(case)):
                return call.run(attention if backend.is_plain_sdpa else _without_dispatch_modes(attention))
        return on_math(call)

    modes: list[Any] = [allocations, *[contextlib.nullcontext()] * _MODEL_ROUNDS]  # The first run is the warm-up too.
    for mode in modes:
        run, _ = reference.model.start()
        with as_kernel(CallResult(), setup), intercepting(attend), mode:
            start = time.perf_counter()
            run()
            synchronize(setup.device)
            seconds.append(time.perf_counter() - start)
    return seconds[1:], allocations.peak


def _time_call(setup: Setup, call: Call, attention: Attention) -> float:
    """Runs the forward, and the backward if there is one. Returns the seconds that they take."""
    setup.timer.start_call()  # Each call has the whole timeout.
    start = time.perf_counter()
    out = call.run(attention)
    if call.needs_grad:
        torch.autograd.grad(out, [call.tensors[name] for name in call.needs_grad], out.detach(), allow_unused=True)
    synchronize(call.q.device)
    return time.perf_counter() - start


def _add_times(cost: Cost, time_call: Callable[[Attention], float], bare: Attention, guarded: Attention) -> None:
    off: list[float] = []
    on: list[float] = []
    while len(off) < _MIN_ROUNDS or (len(off) < _MAX_ROUNDS and sum(off + on) < _ENOUGH_SECONDS):
        off.append(time_call(bare))
        on.append(time_call(guarded))
    low, _, high = statistics.quantiles(map(operator.sub, on, off))
    cost.seconds, cost.added_seconds = round(min(off), 7), round(min(on) - min(off), 7)
    cost.added_range = (round(low, 7), round(high, 7))


def _without_dispatch_modes(attention: Attention) -> Attention:
    """Dynamo never again compiles a function that it has met under a dispatch mode, and a kernel may use Dynamo."""

    def call(*tensors: Any, **options: Any) -> Tensor:
        with _disable_current_modes():
            out = attention(*tensors, **options)
        return out.view_as(out)  # The view lets the dispatch mode see the output.

    return call


def _peak_bytes(setup: Setup, call: Call, attention: Attention) -> int:
    with _Allocations() as allocations:
        _time_call(setup, call, attention)
    return int(allocations.peak)


class _Allocations(ModeWithoutDynamo):
    """Tracks the most bytes that new tensors hold at once. A kernel's own scratch memory is not seen."""

    def __init__(self) -> None:
        super().__init__()
        self._earlier: set[StorageWeakRef] = set()  # These storages, such as weights, were there before.
        self._sizes: dict[StorageWeakRef, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._earlier.update(_storages((args, kwargs)).keys() - self._sizes.keys())
        result = func(*args, **(kwargs or {}))
        sizes = self._sizes | {ref: size for ref, size in _storages(result).items() if ref not in self._earlier}
        self._sizes = {ref: size for ref, size in sizes.items() if not ref.expired()}
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result


def _storages(values: object) -> dict[StorageWeakRef, int]:
    sizes = {}
    for leaf in tree_leaves(values):
        if type(leaf) in (Tensor, torch.nn.Parameter):
            with contextlib.suppress(NotImplementedError):  # The tensor has no storage.
                sizes[StorageWeakRef(leaf.untyped_storage())] = leaf.untyped_storage().nbytes()
    return sizes
