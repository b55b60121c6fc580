"""Finds the declaration that a user's kernel lacks, if most of its checks fail or it has the other causal corner."""

from collections import Counter
from dataclasses import replace
from typing import Any

from sdpa_cases import Case
from sdpa_harness.checks.check import Check
from sdpa_harness.runner.worker import Worker
from sdpa_harness.targets import Target

Keywords = dict[str, Any]

_MIN_FAILURES = 8
_PLAIN: Keywords = {"dtype": "fp16", "batch": 1, "heads": 2, "q_len": 128, "head_dim": 64}
_CORNER: Keywords = {"kv_len": 256, "causal": True}
_BOTTOM_RIGHT: Keywords = {"causal": "bottom_right"}
_VALUES: Keywords = {"dtype": ["fp16", "bf16", "fp32", "fp64"], "head_dim": [8, 16, 32, 64, 80, 128, 256]}
# Each entry changes the plain call. If that fails, the first of the entry's declarations that helps is taken.
_PROBES: list[tuple[Keywords, list[Keywords]]] = [
    ({"kv_len": 512}, [{"equal_lengths": True}]),
    (_CORNER, [_BOTTOM_RIGHT, {"equal_lengths": True}]),
    ({"q_len": 130}, [{"length_multiple": size} for size in (16, 32, 64, 128)]),
    ({"v_dim": 32}, [{"equal_head_dims": True}]),
    ({"batch": 2, "q_layout": "cache", "k_layout": "padded", "v_layout": "sbhd"}, [{"contiguous": True}]),
    ({f"{tensor}_layout": "stride2" for tensor in "qkv"}, [{"contiguous": "last_dim"}]),
]


class MixUps:
    """Follows the unguarded checks of users' kernels. Each search is made once for each kernel."""

    def __init__(self) -> None:
        self._executed: Counter[str] = Counter()
        self._failed: Counter[str] = Counter()
        self._found: dict[tuple[str, bool], str | None] = {}

    def suggest(self, worker: Worker, check: Check, has_failed: bool) -> str | None:
        name, problem = check.backend.name, check.case.problem
        self._executed[name] += 1
        self._failed[name] += has_failed
        most_fail = self._failed[name] >= max(_MIN_FAILURES, self._executed[name] / 2)
        has_a_corner = (problem.causal or problem.features) and problem.q_len != problem.kv_len
        if not has_failed or not (most_fail or has_a_corner):
            return None
        if (name, most_fail) not in self._found:
            self._found[name, most_fail] = None  # The other workers go on meanwhile.
            keywords = (_everything if most_fail else _corner)(worker, check.backend)
            worker.restart()
            arguments = ", ".join(f"{keyword}={value!r}" for keyword, value in keywords.items()).replace("'", '"')
            self._found[name, most_fail] = f"@sdpa_harness.supports({arguments})" if keywords else None
        return self._found[name, most_fail]


def _passes(worker: Worker, backend: Target, declaration: Keywords, axes: Keywords) -> bool:
    """Returns whether the kernel, so declared, is right on the nearest call that it takes. It may decline others."""
    hashable = {name: tuple(value) if isinstance(value, list) else value for name, value in declaration.items()}
    target = replace(backend, declaration=tuple(hashable.items()))
    is_bshd = "signature" in declaration or "dim_order" in declaration
    layouts = {f"{tensor}_layout": "bshd" for tensor in "qkv" if is_bshd}
    (case,) = worker.nearest(target, [Case.of(**_PLAIN | layouts | axes)])
    result = worker.run(Check(case, target)) if case else None
    if result is None or result.status == "unsupported":
        return bool(axes)  # The plain call itself must run.
    return not result.is_wrong


def _corner(worker: Worker, backend: Target) -> Keywords:
    nan: Keywords = {"propagates_nan": False}
    is_mixed_up = not _passes(worker, backend, nan, _CORNER) and _passes(worker, backend, nan | _BOTTOM_RIGHT, _CORNER)
    return _BOTTOM_RIGHT if is_mixed_up else {}


def _everything(worker: Worker, backend: Target) -> Keywords:
    def passes(more: Keywords, axes: Keywords) -> bool:
        return _passes(worker, backend, found | more, axes)

    found: Keywords = {"propagates_nan": False}
    conventions: list[tuple[Keywords, list[Keywords]]] = [
        ({}, [{}]),
        ({"signature": "flash_attn"}, [{}, _CORNER]),
        ({"dim_order": "bshd"}, [{}]),
        ({"causal_only": True}, [{}]),
    ]
    right = next((each for each, calls in conventions if all(passes(each, axes) for axes in calls)), None)
    if right is None:
        return {}
    found |= right
    for axis, values in _VALUES.items():
        taken = [value for value in values if passes({}, {axis: value})]
        if taken != values:
            found[f"{axis}s"] = taken
    for axes, declarations in _PROBES:
        if not passes({}, axes):
            found |= next((each for each in declarations if passes(each, axes)), {})
    del found["propagates_nan"]
    return found if passes({}, {}) else found | {"propagates_nan": False}
