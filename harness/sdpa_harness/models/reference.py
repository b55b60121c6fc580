"""Finds what a model computes on MATH without a patch, in its own dtype and in a higher precision.

The difference between the two is the model's rounding error, against which other runs are measured.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa_harness.devices import device_fault
from sdpa_harness.errors import one_line
from sdpa_harness.guards.built_in import Guard
from sdpa_harness.models.loading import Model
from sdpa_harness.models.on_math import MathRun
from sdpa_harness.models.precision import higher_precision
from sdpa_harness.models.tracing import Key, Trace, digests, have_same_shape
from sdpa_harness.results.records import round_for_storage

NEGLIGIBLE = 1e-4  # In a half-precision model, a smaller relative change is none.
_HUGE = 1e30  # Such a value marks a masked element, and depends on the dtype.


class PreciseRun(NamedTuple):
    trace: Trace  # This is empty if the model cannot run in the higher precision.
    constants: set[int]  # These checksums identify the tensors that were rounded before the run, such as weights.
    why_not: str | None = None


class Reference:
    def __init__(self, model: Model, device: torch.device) -> None:
        self.model, self.layers, self._device = model, set[str](), device
        self.plain = MathRun(model, self.layers)
        outputs = (each.sample.dtype for key, each in self.plain.trace.items() if key.role == "layer")
        floats = [torch.float64, *self.plain.dtypes, *(dtype for dtype in outputs if dtype.is_floating_point)]
        self._low = max(floats, key=lambda dtype: torch.finfo(dtype).eps)
        self.high = torch.float32 if self._low.itemsize < 4 else torch.float64
        self.eps = torch.finfo(self._low).eps
        self.precise = self.run_precisely()
        self._defined = self._defined_elements()
        self.is_repeatable = digests(MathRun(model, self.layers).trace) == digests(self.plain.trace)

    def run_precisely(self, guard: Guard | None = None, **options: Any) -> PreciseRun:
        if self._low == self.high:
            return PreciseRun({}, set(), "the model is in float64 already")
        try:
            mode = higher_precision(self._low, self.high, constants := set[int]())
            return PreciseRun(MathRun(self.model, self.layers, guard, mode, **options).trace, constants)
        except Exception as error:  # An operator may lack the dtype, or the run may not fit in memory.
            if device_fault(self._device):
                raise
            return PreciseRun({}, set(), f"it does not run in {self.high}: {one_line(error)}")

    def _defined_elements(self) -> dict[Key, Tensor]:
        """Marks the finite elements that do not depend on a query that sees no key. Such a query has no one answer."""
        plain, base, moved = self.plain.trace, self.precise.trace or self.plain.trace, Trace()
        if self.plain.has_hidden_rows and self.precise.trace:
            moved = self.run_precisely(moves_hidden_rows=True).trace
        elif self.plain.has_hidden_rows:
            moved = MathRun(self.model, self.layers, moves_hidden_rows=True).trace
        defined = {}
        for key in base:
            values = base[key].sample.double()
            defined[key] = values.abs() < _HUGE
            if have_same_shape(key, moved, base):
                size = rms(values[defined[key]])
                is_unmoved = (moved[key].sample.double() - values).abs() <= min(self.eps / 8, NEGLIGIBLE) * size
                # A loss that depends on such a query is no padding, and neither are its gradients.
                if is_unmoved.any() or key.role == "layer":
                    defined[key] &= is_unmoved
            if have_same_shape(key, plain, base):
                defined[key] &= plain[key].sample.double().abs() < _HUGE
        return defined

    def distance(self, found: Trace, expected: Trace, key: Key, *, everywhere: bool = False) -> float:
        """Returns the rms of a tensor's difference over its rms, in the defined elements unless `everywhere`."""
        ours, theirs, defined = found[key].sample.double(), expected[key].sample.double(), self._defined.get(key)
        if everywhere or defined is None or defined.shape != theirs.shape:
            defined = theirs.abs() < _HUGE
        return _relative(ours[defined], theirs[defined])

    def measure(self, found: Trace) -> dict[str, Any]:
        """Returns the fields of a ModelRun that say how far a run on a backend is from the reference."""
        runs = (found, self.plain.trace, self.precise.trace or self.plain.trace)
        keys, compared = _what_to_compare(*runs)
        if not (all(have_same_shape(key, *runs) for key in keys) and any(self._defined[key].any() for key in keys)):
            return {"difference": None, "why_no_distance": "no output can be compared"}
        if self.plain.dropouts:
            return {"difference": None, "why_no_distance": "the model has dropout"}
        ours, theirs, exact = (
            torch.cat([run[key].sample.double()[self._defined[key]] for key in keys]) for run in runs
        )
        difference = round_for_storage(float((ours - theirs).abs().max() / theirs.abs().max()))
        if self.precise.why_not:
            return {"difference": difference, "why_no_distance": self.precise.why_not}
        distances = {"distance": _relative(ours, exact), "math_distance": _relative(theirs, exact)}
        return {"difference": difference, "compared": compared} | {
            n: round_for_storage(d) for n, d in distances.items()
        }


def _what_to_compare(found: Trace, plain: Trace, precise: Trace) -> tuple[list[Key], str]:
    """Chooses the model's float outputs or, if it has none or the runs have chosen other tokens, an earlier tensor."""
    floats = [key for key in plain if key.role == "output" and plain[key].sample.is_floating_point()]
    others = [key for key in plain if key.role == "output" and key not in floats]
    if floats and all(
        key in run and run[key].digest == plain[key].digest for run in (found, precise) for key in others
    ):
        return floats, "the output"
    layers = [key for key in plain if key.role == "layer" and plain[key].passes == 1]
    return layers[-1:], f"the first output of {layers[-1].name}" if layers else ""


def rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt()) if values.numel() else 0.0


def _relative(found: Tensor, expected: Tensor) -> float:
    error = rms(found - expected)
    return error / (rms(expected) or error or 1) if error < math.inf else math.inf  # NaN counts as infinite.
