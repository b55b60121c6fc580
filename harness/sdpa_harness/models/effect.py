"""Decides whether a patch or a guard changes what a model computes, by comparing both on MATH.

A model amplifies rounding, and a token that rounding has flipped changes all that follows. So the two are compared in
a higher precision, where only a change to the formula remains. A patch may act in one dtype alone, so they are compared
in the model's own dtype too, until a token flips. docs/own-model.md states the limits.
"""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch

from sdpa_harness.capturing.hooks import hidden_from_program
from sdpa_harness.guards.built_in import Guard
from sdpa_harness.models.isolation import original_torch
from sdpa_harness.models.on_math import MathRun
from sdpa_harness.models.reference import NEGLIGIBLE, PreciseRun, Reference, rms
from sdpa_harness.models.tracing import Key, Trace, digests, have_same_shape
from sdpa_harness.results.records import Finding, round_for_storage

# The limits are these multiples of the model's rounding error: in its own dtype, in the higher precision, and there
# before a loop has amplified anything, if the patch brings no rounded constants of its own.
_OWN_FACTOR, _PRECISE_FACTOR, _EXACT_FACTOR = 8, 2, 1 / 64
_MAX_ROUNDING = 1 / 32  # A larger error may come from another token, and would hide a wrong patch.
_FEW_ELEMENTS = 64  # The rounding error of fewer elements can be near 0 by chance.
_TOKEN_DTYPES = (torch.int32, torch.int64)
_SAME_OUTPUT = 128  # In the higher precision, outputs within this many epsilons are the same.


class Effect(NamedTuple):
    word: Literal["equal", "rounding", "wrong"]
    is_idle: bool  # It changes no call and no output.
    finding: Finding | None = None
    why_coarse: str | None = None  # This is why there was no comparison in the higher precision.


def effect_of(reference: Reference, guard: Guard | None, **options: Any) -> Effect:
    """Runs the model as it is now, which may be patched, through the guard."""
    run, plain = MathRun(reference.model, reference.layers, guard, **options), reference.plain
    has_same_calls = run.signatures == plain.signatures
    if plain.dropouts - run.dropouts or run.dropouts.keys() - plain.dropouts.keys():
        return Effect("wrong", False, Finding("changes_model", "it removes a dropout, or changes its rate"))
    if digests(run.trace) == digests(plain.trace):
        return Effect("equal", is_idle=has_same_calls)
    precise = reference.run_precisely(guard, **options) if reference.precise.trace else reference.precise
    with original_torch(), hidden_from_program():
        if finding := next(_changes(reference, run.trace, precise), None):
            return Effect("wrong", False, finding)
    is_idle, results = has_same_calls and not reference.is_repeatable, ("output", "gradient")
    if _has_float_output(run.trace) and digests(run.trace, *results) == digests(plain.trace, *results):
        return Effect("equal", is_idle)
    return Effect("rounding", is_idle, why_coarse=precise.why_not)


def _changes(reference: Reference, own: Trace, precise: PreciseRun) -> Iterator[Finding]:
    """Yields what differs by more than rounding explains, the earliest first."""
    plain, changes = reference.plain.trace, _changes_in_higher_precision(reference, precise)
    # A layer may hand over other values, for padding say, if nothing of that reaches the model's outputs.
    has_same_outputs = _has_same_outputs(reference, precise.trace)
    yield from (finding for key, finding in changes.items() if not (has_same_outputs and key.role == "layer"))
    for key in _before_any_flip(plain, own):
        is_telling = plain[key].sample.numel() >= _FEW_ELEMENTS or not reference.precise.trace
        if is_telling and key not in changes:
            yield from filter(None, [_compare(reference, own, plain, key, _own_limit(reference, key))])


def _changes_in_higher_precision(reference: Reference, precise: PreciseRun) -> dict[Key, Finding]:
    found, expected = precise.trace, reference.precise.trace
    if not found:
        return {}
    start = [key for key in _before_any_flip(expected, found) if have_same_shape(key, found, expected)]
    # Weights that the patch has changed keep their rounding in any precision, so they can flip a token there too.
    has_new_constants = not precise.constants <= reference.precise.constants
    rounds = has_new_constants and any(reference.distance(found, expected, key) > NEGLIGIBLE for key in start)
    keys = start if rounds else expected
    findings = {key: _compare(reference, found, expected, key, _precise_limit(reference, key, rounds)) for key in keys}
    return {key: finding for key, finding in findings.items() if finding}


def _before_any_flip(run: Trace, other: Trace) -> list[Key]:
    """Returns the float tensors of the first pass, and the layers' later ones while both runs chose the same tokens."""
    floats = {key: each for key, each in run.items() if each.sample.is_floating_point()}
    later = {key for key in floats if key.role == "layer" and run[key].follows_same_tokens(other.get(key))}
    return [key for key, each in floats.items() if each.passes <= 1 or key in later]


def _rounding_error(reference: Reference, key: Key) -> float:
    plain, precise = reference.plain.trace, reference.precise.trace
    if not have_same_shape(key, plain, precise):
        return math.inf
    return max(reference.distance(plain, precise, key), reference.eps)


def _precise_limit(reference: Reference, key: Key, has_rounded_constants: bool) -> float:
    if reference.precise.trace[key].sample.dtype in _TOKEN_DTYPES:  # A token is the same, or it is not.
        return 0
    rounding = _rounding_error(reference, key)
    if key.role == "gradient":  # A gradient that is 0 in exact arithmetic holds nothing but rounding.
        return _PRECISE_FACTOR * rounding
    limit = _PRECISE_FACTOR * min(rounding, _MAX_ROUNDING)
    if key.role == "layer" and reference.precise.trace[key].passes == 1 and not has_rounded_constants:
        return min(limit, max(_EXACT_FACTOR * rounding, NEGLIGIBLE))
    return limit


def _own_limit(reference: Reference, key: Key) -> float:
    plain, precise = reference.plain.trace, reference.precise.trace
    if not precise and key.role == "gradient":  # Its rounding error may be as large as that of the largest gradient.
        sizes = {each: rms(plain[each].sample.double()) for each in plain if each.role == "gradient"}
        return math.sqrt(reference.eps) * max(sizes.values()) / sizes[key] if sizes[key] else math.inf
    if not precise:
        return math.sqrt(reference.eps)
    if key.role != "layer":
        return _OWN_FACTOR * _rounding_error(reference, key)
    # One step of decoding has few elements, and the precise run may have chosen other tokens by then.
    passes = (
        [key._replace(number=1), key] if plain[key].follows_same_tokens(precise.get(key)) else [key._replace(number=1)]
    )
    return _OWN_FACTOR * max(_rounding_error(reference, each) for each in passes)


def _compare(reference: Reference, found: Trace, expected: Trace, key: Key, limit: float) -> Finding | None:
    what = f"on MATH, it changes {expected[key].description}"
    if not have_same_shape(key, found, expected):
        now = f"the shape {list(found[key].shape)}" if key in found else "nothing"
        message = f"{what} from the shape {list(expected[key].shape)} to {now}"
        return Finding("changes_model", message) if key.role == "output" else None  # It may replace a layer or weight.
    if (distance := reference.distance(found, expected, key)) <= limit:
        return None
    if expected[key].sample.dtype in _TOKEN_DTYPES:
        count = int((found[key].sample != expected[key].sample).sum())
        return Finding("changes_model", f"{what} in {count:,} of {expected[key].sample.numel():,} elements")
    how = f"by {distance:.2g} of its size" if distance < math.inf else "to NaN or infinity"
    message = f"{what} {how}; the limit is {limit:.2g}"
    return Finding("changes_model", message, ratio=round_for_storage(distance / limit))


def _has_same_outputs(reference: Reference, found: Trace) -> bool:
    expected, limit = reference.precise.trace, _SAME_OUTPUT * torch.finfo(reference.high).eps
    return _has_float_output(expected) and all(
        have_same_shape(key, found, expected) and reference.distance(found, expected, key, everywhere=True) <= limit
        for key in expected
        if key.role == "output"
    )


def _has_float_output(run: Trace) -> bool:
    """Only such an output shows a small change. Tokens can stay the same by chance."""
    return any(key.role == "output" and each.sample.is_floating_point() for key, each in run.items())
