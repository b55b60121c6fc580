"""Adapts ("fits") test cases to a kernel: each unsupported case is changed into the nearest supported case.

An axis is a parameter of a case, such as its dtype or head dim.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from sdpa_cases import Case
from sdpa_cases.case import changed
from sdpa_cases.features import KEYWORDS
from sdpa_cases.generate.factors import FACTORS, PAIRS, SupportedValues, rows_of, space_within
from sdpa_harness.backends.spec import BackendSpec

_MAX_CHANGES = 16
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
        unsupported = next(backend.unguarded_support.unsupported(current.problem), None)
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


def fit(backend: BackendSpec, cases: Sequence[Case], *, all_pairs: bool) -> Fit:
    """Returns the cases to add. With `all_pairs`, further cases restore the pairwise coverage that fitting lost."""
    supported = dict.fromkeys(filter(None, (nearest(backend, case) for case in cases)))
    given, values = set(cases), SupportedValues()
    if all_pairs and not given.issuperset(supported):
        values = _supported_values(backend, list(supported))
        further = PAIRS.missing_cases(supported, [space_within(values)])
        supported |= dict.fromkeys(filter(None, (nearest(backend, case) for case in further)))
    return Fit([case for case in supported if case not in given], values)


def _supported_values(backend: BackendSpec, cases: Sequence[Case]) -> SupportedValues:
    seen = {pair for row in rows_of(cases) for pair in row.items()}
    supported = {axis: [value for value in values if (axis, value) in seen] for axis, values in FACTORS.items()}
    declared = backend.support.head_dims
    if declared and (len(declared) <= _MAX_HEAD_DIMS or not supported["head_dim"]):
        step = math.ceil(len(declared) / _MAX_HEAD_DIMS)
        supported["head_dim"] = [str(size) for size in sorted(set(declared))[::step] if size > 0]
    return supported
