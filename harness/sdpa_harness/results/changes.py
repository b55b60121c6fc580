"""Names the ways in which a run differs from its baseline. The judge decides which of them fail the job."""

import enum
import math

from sdpa_harness.results.failures import is_graver
from sdpa_harness.results.records import EXECUTED, Result, RunHeader

# Accuracy has drifted when the share of the budget used moves by both. Gradients summed in another order stay below.
_DRIFT_FACTOR, _DRIFT_STEP = 2, 0.1
_MATH_TOLERANCE = 1e-9  # This is far above the rounding of float64, and far below any change of meaning.


class Change(enum.Enum):
    """A kind of change, listed from the most pressing. The values are the words of `--fail-on`."""

    NEW_FAILURE = "new-failure"
    WORSE = "worse-failure"
    OTHER_FAILURE = "other-failure"
    LOST_SUPPORT = "lost-support"
    FIXED = "fixed"
    STILL_FAILING = "still-failing"
    GAINED_SUPPORT = "gained-support"
    OUT_OF_MEMORY = "out-of-memory"
    KERNEL = "other-kernel"
    LESS_ACCURATE = "less-accurate"
    MORE_ACCURATE = "more-accurate"
    PADDING_ROWS = "padding-rows"
    OUTPUT = "output-changed"
    ADDED = "added"
    MISSING = "missing"
    GUARD_VERDICT = "guard-verdict"
    REFERENCE = "reference-moved"

    @property
    def title(self) -> str:
        return _TITLES.get(self.value, self.value.replace("-", " "))


_TITLES = {
    "other-kernel": "another kernel chosen",
    "padding-rows": "padding rows changed",
    "output-changed": "output changed within budget",
    "added": "not in the baseline",
    "missing": "only in the baseline",
    "guard-verdict": "guard verdict changed",
}
SIDE_CHANGES = (Change.KERNEL, Change.LESS_ACCURATE, Change.MORE_ACCURATE, Change.OUTPUT)


def change_of(old: Result | None, new: Result, *, is_accounted_for: bool) -> Change | None:
    """Returns how the status or the failure differs. A failure is accounted for by a known issue or the baseline."""
    if old is None:
        return Change.NEW_FAILURE if new.is_wrong and not is_accounted_for else Change.ADDED
    if new.is_wrong and old.is_wrong:
        return (
            Change.STILL_FAILING if is_accounted_for else Change.OTHER_FAILURE if is_graver(old, new) else Change.WORSE
        )
    if new.is_wrong:
        return Change.GAINED_SUPPORT if is_accounted_for and old.status != "pass" else Change.NEW_FAILURE
    if new.status == "unsupported":
        return Change.LOST_SUPPORT if old.status == "pass" else None
    if new.status == "out_of_memory":
        return Change.OUT_OF_MEMORY if old.status in EXECUTED else None
    if old.is_wrong:
        return Change.FIXED
    if old.status == "unsupported":
        return Change.GAINED_SUPPORT
    return Change.PADDING_ROWS if old.status == "pass" and old.padding_rows != new.padding_rows else None


def side_change_of(old: Result, new: Result) -> Change | None:
    """Returns a change of kernel, accuracy or output, which can occur while the status stays the same."""
    if old.kernel and new.kernel and old.kernel != new.kernel:
        return Change.KERNEL
    if not (old.status == new.status == "pass" and old.padding_rows == new.padding_rows):
        return None
    if old.ratio is not None and new.ratio is not None:
        low, high = sorted((old.ratio, new.ratio))
        if high > max(_DRIFT_FACTOR * low, low + _DRIFT_STEP):
            return Change.LESS_ACCURATE if high == new.ratio else Change.MORE_ACCURATE
    has_fingerprints = None not in (old.fingerprint, new.fingerprint)
    return Change.OUTPUT if has_fingerprints and old.fingerprint != new.fingerprint else None


def environment_changes(old: RunHeader, new: RunHeader) -> dict[str, tuple[str, str]]:
    then, now = ({"harness": header.harness, **header.environment.facts} for header in (old, new))
    return {name: (then.get(name, "-"), now.get(name, "-")) for name in now | then if then.get(name) != now.get(name)}


def moved_references(old: RunHeader, new: RunHeader) -> dict[str, list[str]]:
    """Maps "inputs" or "math" to the reference problems on which it has changed."""
    moved: dict[str, list[str]] = {}
    for case, now in new.reference.items():
        then = old.reference.get(case, now)
        if then.inputs != now.inputs:
            moved.setdefault("inputs", []).append(case)
        elif not math.isclose(then.math, now.math, abs_tol=_MATH_TOLERANCE):
            moved.setdefault("math", []).append(case)
    return moved
