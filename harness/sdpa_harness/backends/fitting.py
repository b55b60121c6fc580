"""Adapts ("fits") test cases to a kernel: each unsupported case is changed into the nearest supported case.

An axis is a parameter of a case, such as its dtype or head dim.
"""

import functools
import math
import zlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sdpa_cases import Case, suite
from sdpa_cases.case import changed
from sdpa_cases.features import KEYWORDS
from sdpa_cases.generate import with_random_features
from sdpa_cases.generate.factors import FACTORS, PAIRS, SupportedValues, rows_of, space_within
from sdpa_cases.generate.order import MAX_CHEAP_TILES, Pairs, tiles
from sdpa_cases.suites import COVERING
from sdpa_cases.suites.plain import plain_calls
from sdpa_harness.backends.spec import BackendSpec

_MAX_CHANGES = 24
_MIN_SMOKE_CASES = 110
_FEATURES_EVERY = 4  # Besides the plainest cases, one in this many is also checked with features.
_MAX_HEAD_DIMS = 16  # A kernel that declares more head dims than this is tested on the usual sizes, not on all.


class Fit(NamedTuple):
    added: list[Case]
    # For each axis, the values that this backend supports. Pairwise coverage counts only these.
    supported_values: SupportedValues


def nearest(backend: BackendSpec, case: Case) -> Case | None:
    """Returns the case if the backend supports it, or else the nearest supported case with its purpose, or None."""
    if backend.is_packed != case.problem.is_packed:
        return None
    current = case
    for _ in range(_MAX_CHANGES):
        unsupported = next(backend.unguarded_support.unsupported_in(current), None)
        if unsupported is None:
            return current if _keeps_purpose(case, current) else None
        for change in unsupported.alternatives:
            if valid := changed(current, **change):
                current = valid
                break
        else:
            return None
    return None


def _keeps_purpose(case: Case, fitted: Case) -> bool:
    """Returns False if a case with explicit strides changed shape, or a case lost all features (such as softcap)."""
    has_explicit_strides = any(layout[0].isdigit() for layout in vars(fitted.layouts).values())
    if has_explicit_strides and any(case.problem.shape(name) != fitted.problem.shape(name) for name in "qkv"):
        return False
    had_features, has_features = (bool(each.problem.features.keys() & KEYWORDS.keys()) for each in (case, fitted))
    return has_features or not had_features


def features_to_add(backend: BackendSpec) -> list[str]:
    """Returns the features that a user's dense kernel names. Only a few suites have cases with features."""
    return [] if backend.name or backend.is_packed else list(backend.support.features)


def stand_ins(backend: BackendSpec, case: Case, suite_name: str) -> list[Case]:
    """Returns what is checked for a case of a fitted suite: the nearest case, and now and then that with features."""
    fitted = nearest(backend, case)
    if not fitted:
        return []
    if backend.support.batch_invariant and suite_name == "smoke" and fitted.problem.same_bits == "batch":
        # A kernel may split the keys otherwise only once the batch fills a GPU. That case is too slow to give to all.
        return [fitted, *filter(None, [changed(fitted, batch=32, heads=4, kv_heads=4)])]
    features = features_to_add(backend) if suite_name in ("smoke", *COVERING) else []
    if not features or not (case in _plain_calls() or zlib.crc32(case.id.encode()[::-1]) % _FEATURES_EVERY == 0):
        return [fitted]
    featured = with_random_features(fitted, features)
    return [fitted, *filter(None, [featured and nearest(backend, featured)])]


@functools.cache
def _plain_calls() -> frozenset[Case]:
    return frozenset(plain_calls())


def fit(backend: BackendSpec, cases: Sequence[Case], suite_name: str) -> Fit:
    """Returns the cases to add to a suite. Many cases may have the same nearest one, so others make up for that."""
    supported = dict.fromkeys(each for case in cases for each in stand_ins(backend, case, suite_name))
    given, values = set(cases), SupportedValues()
    if suite_name in COVERING and any(case not in given and not case.problem.features for case in supported):
        values = _supported_values(backend, list(supported))
        further = PAIRS.missing_cases(supported, [space_within(values)])
        supported |= dict.fromkeys(filter(None, (nearest(backend, case) for case in further)))
    elif suite_name == "smoke" and supported:
        lacking = _MIN_SMOKE_CASES - sum(_is_sure_to_run(backend, case) for case in supported)
        supported |= dict.fromkeys(_best_of_pr(backend, supported)[:lacking] if lacking > 0 else [])
    return Fit([case for case in supported if case not in given], values)


def _is_sure_to_run(backend: BackendSpec, case: Case) -> bool:
    return not case.problem.unusual_form and bool(backend.support.gradients or not case.problem.grads)


def _best_of_pr(backend: BackendSpec, present: Collection[Case]) -> list[Case]:
    """Returns the fitted cases of `pr`, with those first that add most to the present ones for their time."""
    fitted = filter(None, (nearest(backend, case) for case in suite("pr") if _is_sure_to_run(backend, case)))
    cases = dict.fromkeys([*present, *(case for case in fitted if tiles(case) <= MAX_CHEAP_TILES // 2)], 1)
    order = Pairs(dict.fromkeys(cases, ("any",))).order_by_coverage(cases, first=present)
    return [case for case in order if case not in present]


def _supported_values(backend: BackendSpec, cases: Sequence[Case]) -> SupportedValues:
    seen = {pair for row in rows_of(cases) for pair in row.items()}
    supported = {axis: [value for value in values if (axis, value) in seen] for axis, values in FACTORS.items()}
    declared = backend.support.head_dims
    if declared and (len(declared) <= _MAX_HEAD_DIMS or not supported["head_dim"]):
        step = math.ceil(len(declared) / _MAX_HEAD_DIMS)
        supported["head_dim"] = [str(size) for size in sorted(set(declared))[::step] if size > 0]
    return supported
