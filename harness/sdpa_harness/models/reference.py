"""Finds what a model computes on MATH without a patch, and measures other runs of the model against that.

A model amplifies rounding, and a token that rounding has flipped changes all that follows. So a patch is judged in a
higher precision, where only a change to the formula remains. A patch may act in one dtype alone, so the first pass
through the layers is compared in the model's own dtype too. docs/own-model.md states the limits.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_harness.capturing.hooks import hidden_from_program, is_plain
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.devices import device_fault
from sdpa_harness.errors import one_line
from sdpa_harness.guards.built_in import FUSED_KERNELS, HIDDEN_BELOW, Guard, is_enabled, options_by_name
from sdpa_harness.models.isolation import original_torch
from sdpa_harness.models.loading import Model
from sdpa_harness.models.precision import higher_precision
from sdpa_harness.models.tracing import Key, Trace, trace
from sdpa_harness.oracle.fingerprints import digest_of
from sdpa_harness.results.records import Finding, round_for_storage

# These multiples of the model's own rounding error are the limits in the higher precision, and in its own dtype.
_PRECISE_FACTOR, _OWN_FACTOR = 2, 8
_MAX_ROUNDING = 1 / 32  # A larger error may come from another token, and would hide a wrong patch.
_FEW_ELEMENTS = 64  # The rounding error of fewer elements can be near 0 by chance.
_EXACT = 128  # In the higher precision, outputs within this many epsilons are the same.
_HUGE = 1e30  # Such a value marks a masked element, and depends on the dtype.


def enabled_kernels() -> frozenset[str]:
    return frozenset(filter(is_enabled, FUSED_KERNELS))


def on_math(call: Call) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return call.run()


class MathRun:
    """One run with every call on MATH. It has no attention dropout, whose random numbers depend on a call's shape."""

    def __init__(
        self,
        model: Model,
        layers: set[str],
        guard: Guard | None = None,
        precision: contextlib.AbstractContextManager[None] | None = None,
        *,
        moves_hidden_rows: bool = False,
        around_kernel: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        self.signatures: list[Hashable] = []
        self.dtypes: set[torch.dtype] = set()
        self.kernels: set[str] = set()  # The model has left these kernels enabled for some call.
        self.has_backward = self.has_dropout = self.has_hidden_rows = False
        self._moves_hidden_rows, self._around_kernel = moves_hidden_rows, around_kernel
        attention = guard(self._attention) if guard else self._attention
        self.trace = trace(model, lambda call, layer: call.run(attention), layers, precision)

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        call = Call.of(query, key, value, **options_by_name(args, kwargs))
        with self._around_kernel():
            with hidden_from_program():
                self.signatures.append(_signature(call))
                hidden_rows = _hidden_rows(call)
            self.dtypes.add(query.dtype)
            self.kernels |= enabled_kernels()
            self.has_dropout |= bool(call.options.pop("dropout_p", 0))
            self.has_hidden_rows |= hidden_rows is not None
            out = on_math(call)
        if out.grad_fn:
            out.grad_fn.register_prehook(lambda gradients: setattr(self, "has_backward", True))
        return out + hidden_rows if self._moves_hidden_rows and hidden_rows is not None else out


def _signature(call: Call) -> Hashable:
    """Returns all that a kernel can know of a call, apart from the values of Q, K and V."""
    plain = {name: each for name, each in call.tensors.items() if is_plain(each) and not each.is_nested}
    layouts = [(name, t.dtype, t.shape, t.stride(), t.data_ptr() % 16, t.requires_grad) for name, t in plain.items()]
    options = sorted((name, each) for name, each in call.options.items() if name != "attn_mask")
    return (*layouts, *options, digest_of(plain["mask"]) if "mask" in plain else None)


def _hidden_rows(call: Call) -> Tensor | None:
    """Marks the queries that see no key, or returns None if there are none."""
    if (mask := call.tensors.get("mask")) is None:
        return None
    hidden = (~mask if mask.dtype == torch.bool else mask < HIDDEN_BELOW).all(-1, keepdim=True)
    return hidden if hidden.any() else None


class Effect(NamedTuple):
    """What a patch or guard does to the model on MATH."""

    word: Literal["equal", "rounding", "wrong"]
    is_idle: bool  # It changes no call and no output.
    finding: Finding | None = None


class Reference:
    """A model's unpatched runs: on MATH, and on MATH in a higher precision."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.model, self.layers, self._device = model, set[str](), device
        self.plain = MathRun(model, self.layers)
        outputs = (each.sample.dtype for key, each in self.plain.trace.items() if key.role == "layer")
        floats = [torch.float64, *self.plain.dtypes, *(dtype for dtype in outputs if dtype.is_floating_point)]
        self._low = max(floats, key=lambda dtype: torch.finfo(dtype).eps)
        self._high = torch.float32 if self._low.itemsize < 4 else torch.float64
        self._eps = torch.finfo(self._low).eps
        self.why_no_precise: str | None = None
        self.precise = self._precise_trace()
        self._defined = self._defined_elements()
        self.is_repeatable = _digests(MathRun(model, self.layers).trace) == _digests(self.plain.trace)

    def _precise_trace(self, guard: Guard | None = None, **options: Any) -> Trace | None:
        if self._low == self._high:
            self.why_no_precise = "the model is in float64 already"
            return None
        try:
            return MathRun(self.model, self.layers, guard, higher_precision(self._low, self._high), **options).trace
        except Exception as error:  # An operator may lack the dtype, or the run may not fit in memory.
            if device_fault(self._device):
                raise
            self.why_no_precise = f"the model does not run in {self._high}: {one_line(error)}"
            return None

    def _defined_elements(self) -> dict[Key, Tensor]:
        """Marks the finite elements that do not depend on a query that sees no key. Such a query has no one answer."""
        base, moved = self.precise or self.plain.trace, None
        if self.plain.has_hidden_rows and self.precise:
            moved = self._precise_trace(moves_hidden_rows=True)
        elif self.plain.has_hidden_rows:
            moved = MathRun(self.model, self.layers, moves_hidden_rows=True).trace
        defined = {}
        for key, each in base.items():
            values = _values(base, key)
            defined[key] = values.abs() < _HUGE
            if moved and _have_same_shape(key, moved, base):
                size = _rms(values[defined[key]])
                defined[key] &= (_values(moved, key) - values).abs() <= self._eps / 8 * size
            if key in self.plain.trace and self.plain.trace[key].shape == each.shape:
                defined[key] &= _values(self.plain.trace, key).abs() < _HUGE
        return defined

    def effect_of(self, guard: Guard | None, **options: Any) -> Effect:
        """Runs the model as it is now, which may be patched, through the guard, and compares it with the reference."""
        run = MathRun(self.model, self.layers, guard, **options)
        has_same_calls = run.signatures == self.plain.signatures
        if _digests(run.trace) == _digests(self.plain.trace):
            return Effect("equal", is_idle=has_same_calls)
        precise = self._precise_trace(guard, **options) if self.precise else None
        with original_torch(), hidden_from_program():
            if finding := next(self._changes(run.trace, precise), None):
                return Effect("wrong", False, finding)
        results = ("output", "gradient")
        is_equal = _has_float_output(run.trace) and _digests(run.trace, *results) == _digests(
            self.plain.trace, *results
        )
        return Effect("equal" if is_equal else "rounding", is_idle=has_same_calls and not self.is_repeatable)

    def _changes(self, own: Trace, precise: Trace | None) -> Iterator[Finding]:
        """Yields what differs by more than rounding explains, the earliest first."""
        rearranged = set()
        if precise and self.precise:
            changes = dict(self._compare(precise, self.precise, list(self.precise), is_precise=True))
            # A layer may hand over other values, for padding say, if nothing of that reaches the model's outputs.
            if self._has_same_outputs(precise, self.precise):
                rearranged = {key for key in changes if key.role == "layer"}
            yield from (finding for key, finding in changes.items() if key not in rearranged)
        plain = self.plain.trace
        keys = [key for key in plain if plain[key].is_in_first_pass and plain[key].sample.is_floating_point()]
        if precise:
            keys = [key for key in keys if key not in rearranged and plain[key].sample.numel() >= _FEW_ELEMENTS]
        yield from (finding for _, finding in self._compare(own, plain, keys, is_precise=False))

    def _has_same_outputs(self, found: Trace, expected: Trace) -> bool:
        keys = [key for key in expected if key.role == "output"]
        if not _has_float_output(expected):
            return False
        limit = _EXACT * torch.finfo(self._high).eps
        return all(_have_same_shape(key, found, expected) and _distance(found, expected, key) <= limit for key in keys)

    def _compare(
        self, found: Trace, expected: Trace, keys: list[Key], *, is_precise: bool
    ) -> Iterator[tuple[Key, Finding]]:
        for key in keys:
            what = f"on MATH, it changes {expected[key].description}"
            if _have_same_shape(key, found, expected):
                distance, limit = _distance(found, expected, key, self._defined.get(key)), self._limit(key, is_precise)
                if distance > limit:
                    how = f"by {distance:.2g} of its size" if distance < math.inf else "to NaN or infinity"
                    message = f"{what} {how}; rounding explains {limit:.2g}"
                    yield key, Finding("changes_model", message, ratio=round_for_storage(distance / limit))
            elif key.role == "output":  # A patch may replace a layer or a weight, but must keep the model's outputs.
                now = f"the shape {list(found[key].shape)}" if key in found else "nothing"
                yield key, Finding("changes_model", f"{what} from the shape {list(expected[key].shape)} to {now}")

    def _limit(self, key: Key, is_precise: bool) -> float:
        """Returns how far a tensor may move, as a share of its size."""
        if not self.precise:
            # A gradient that is 0 in exact arithmetic holds only rounding, and nothing tells which those are.
            return math.inf if key.role == "gradient" else math.sqrt(self._eps)
        rounding = math.inf
        if _have_same_shape(key, self.plain.trace, self.precise):
            rounding = _distance(self.plain.trace, self.precise, key, self._defined[key])
        if is_precise and key.role != "gradient":
            rounding = min(rounding, _MAX_ROUNDING)
        return (_PRECISE_FACTOR if is_precise else _OWN_FACTOR) * max(rounding, self._eps)

    def distances(self, found: Trace) -> dict[str, Any]:
        """Returns the fields of a ModelRun that say how far a run on a backend is from the reference."""
        plain, precise = self.plain.trace, self.precise or self.plain.trace
        outputs = [key for key in plain if key.role == "output"]
        keys, compared = [key for key in outputs if plain[key].sample.is_floating_point()], "the output"
        tokens = [
            [run[key].digest if key in run else 0 for key in outputs if key not in keys]
            for run in (plain, precise, found)
        ]
        if not keys or not tokens[0] == tokens[1] == tokens[2]:  # Outputs that follow other tokens cannot be compared.
            keys = [key for key in plain if key.role == "layer" and plain[key].is_in_first_pass][-1:]
            compared = f"the first output of {keys[0].name}" if keys else ""
        if not keys or not all(_have_same_shape(key, plain, precise, found) for key in keys):
            return {"difference": None, "why_no_distance": "no output can be compared"}
        ours, theirs, exact = (
            torch.cat([_values(run, key)[self._defined[key]] for key in keys]) for run in (found, plain, precise)
        )
        if not ours.numel():
            return {"difference": None, "why_no_distance": "all of the output depends on queries that see no key"}
        fields: dict[str, Any] = {
            "difference": round_for_storage(float((ours - theirs).abs().max() / theirs.abs().max()))
        }
        if self.plain.has_dropout or not self.precise:
            return fields | {"why_no_distance": self.why_no_precise or "its attention has dropout"}
        return fields | {
            "compared": compared,
            "distance": round_for_storage(_relative(ours, exact)),
            "math_distance": round_for_storage(_relative(theirs, exact)),
        }


def _has_float_output(run: Trace) -> bool:
    """Only such an output shows a small change. Tokens can stay the same by chance."""
    return any(key.role == "output" and each.sample.is_floating_point() for key, each in run.items())


def _digests(run: Trace, *roles: str) -> dict[Key, int]:
    return {key: each.digest for key, each in run.items() if not roles or key.role in roles}


def _have_same_shape(key: Key, *runs: Trace) -> bool:
    return all(key in run and run[key].shape == runs[-1][key].shape for run in reversed(runs))


def _values(run: Trace, key: Key) -> Tensor:
    return run[key].sample.double()


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt()) if values.numel() else 0.0


def _relative(found: Tensor, expected: Tensor) -> float:
    """Returns the rms of the difference over the rms of what is expected. It is infinite for NaN."""
    error = _rms(found - expected)
    if not error < math.inf:
        return math.inf
    return error / (_rms(expected) or error or 1)


def _distance(found: Trace, expected: Trace, key: Key, defined: Tensor | None = None) -> float:
    ours, theirs = _values(found, key), _values(expected, key)
    if defined is None or defined.shape != theirs.shape:
        defined = theirs.abs() < _HUGE
    return _relative(ours[defined], theirs[defined])
