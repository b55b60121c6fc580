"""Decides when two failures are the same, and when one has grown larger than the other.

Baselines, guard verdicts, the groups of a report, shrinking and history all compare failures with these functions.
A finding is one thing that was wrong in a check. Its size is measured in budgets (the error that rounding explains).
"""

import functools
import math
import re
from typing import NamedTuple

from sdpa_harness.results.records import FAILURES, GRADIENTS, LESS_SEVERE, Finding, Kind, Result, case_of

# One fault can show as any of these, depending on the input values.
WRONG_NUMBERS: tuple[Kind, ...] = ("mismatch", "nonfinite", "bias", "noise", "weights_sum", "dv_sum", "hidden_keys")
ERROR_KINDS = ("exception", "crash", "not_capturable", "process_state")  # These are told apart by their messages.
_MAX_LENGTH = 160
_DTYPE = r"\b(?:torch\.|c10::)?(?:b?float\d*|half|double(?! free)|bf16|fp(?:16|32|64))\b"
_HASH = r"(?<![a-z0-9])(?:(?=[a-z]*\d)[a-z0-9]{8,}|[a-f]{8,})(?:-[0-9a-f]{4,})*(?![A-Za-z0-9])"
_NOT_AN_ERROR_CODE = "".join(f"(?<!{word})" for word in ("[Ee]rror ", "rrno ", "[Cc]ode[ =]", "[Cc]ode: ", "tatus[ =]"))
# On another case, the same error quotes other paths, dtypes, generated names, addresses, sizes and shapes.
_PLACEHOLDERS = [
    (re.compile(r"(?<![\w/:])(?:/[\w.+-]+){2,}"), "<path>"),
    (re.compile(_DTYPE, re.IGNORECASE), "<dtype>"),
    (re.compile(_HASH), "#"),
    (re.compile(rf"\b0x[0-9a-f]+|(?<![\w#-]){_NOT_AN_ERROR_CODE}-?\d+(?:[.x]\d+|e[-+]?\d+)*|(?<=[a-z]-)\d+"), "#"),
    (re.compile(r"#(?:, ?#)*(?:,(?=\)))?"), "#"),
]
_MEMORY_SIGNALS = re.compile(r"signal \d+ \((?:Abort|Bus error|Segmentation fault).*")  # One bug can cause any.

_ERROR_GROWTH, _COUNT_GROWTH = 3, 2  # A finding has grown if its error or its count rises by more than this factor.
_COUNT_SLACK = 4  # Different rounding pushes a few more elements over their budgets.
_SEVERITY = {"nonfinite": 3, "mismatch": 2, "bias": 0, "noise": 0}  # Every other kind has 1.
# An error of this many budgets is as large as the values themselves. Beyond that, its size is arbitrary.
_GARBAGE_RATIO = {"bf16": 2**7, "fp16": 2**10, "fp32": 2**23, "fp64": 2**52}


class Failure(NamedTuple):
    """The identity of a failed check. Two checks fail in the same way if these are equal."""

    symptom: str
    known: str | None


@functools.lru_cache(maxsize=2**12)
def normalize_error(error: str) -> str:
    for pattern, placeholder in _PLACEHOLDERS:
        error = pattern.sub(placeholder, error)
    return error[:_MAX_LENGTH]


def error_signature(finding: Finding) -> str:
    """Returns the part of an error's or crash's message that does not depend on the case, for comparing."""
    if finding.kind not in ERROR_KINDS:
        return ""
    if finding.error is None:
        return _MEMORY_SIGNALS.sub("a memory fault", finding.message)
    return normalize_error(finding.message.removesuffix(finding.error)) + normalize_error(finding.error)


def symptom(finding: Finding) -> str:
    """Returns text that is equal for all findings of one fault, on any case."""
    if finding.kind not in WRONG_NUMBERS:
        return f"{finding.kind}: {error_signature(finding)}".removesuffix(": ")
    if finding.tensor in GRADIENTS:
        return "wrong gradients"
    return f"wrong {finding.tensor}" if finding.tensor and finding.tensor != "out" else "wrong output"


def faults(result: Result) -> list[Finding]:
    """Returns the findings, without those that only say under which conditions the others appear."""
    return [each for each in result.findings if each.kind not in ("earlier_call", "not_reproduced")] or result.findings


def main_finding(result: Result) -> Finding:
    """Prefers a new fault to a known one, a severe one to a less severe one, and other kinds to wrong numbers."""
    return min(
        faults(result),
        key=lambda each: (bool(each.known), each.kind in LESS_SEVERE, each.kind in WRONG_NUMBERS, each.tensor != "out"),
    )


def failure_of(result: Result) -> Failure | None:
    if not result.findings:
        return None
    finding = main_finding(result)
    return Failure(symptom(finding), finding.known)


def error_size(finding: Finding) -> float | None:
    """Returns the error as a multiple of its budget, or None if the finding has no size."""
    return math.inf if finding.kind == "nonfinite" or isinstance(finding.found, str) else finding.ratio


def is_same_fault(old: Finding, new: Finding) -> bool:
    """Compares the tensor and the symptom. An old file may have stored only the start of an error's message."""
    return old.tensor == new.tensor and f"{symptom(new)}: ".startswith(f"{symptom(old)}: ")


def covers_finding(old: Result, new: Finding) -> bool:
    """Returns whether the old result has the same finding, about as large or larger."""
    dtype = case_of(new.call if new.module and new.call else old.case).problem.dtype
    in_same_layer = (each for each in old.findings if each.module in (None, new.module))
    return any(is_same_fault(each, new) and not _has_grown(each, new, dtype) for each in in_same_layer)


def _has_grown(old: Finding, new: Finding, dtype: str) -> bool:
    old_severity, new_severity = _SEVERITY.get(old.kind, 1), _SEVERITY.get(new.kind, 1)
    if new_severity > old_severity:
        return True
    if new_severity == 0 and old_severity > 0:  # No element is over its budget any more.
        return False
    if old.count and new.count and new.count > _COUNT_GROWTH * old.count + _COUNT_SLACK:
        return True
    then, now = error_size(old), error_size(new)
    return then is not None and now is not None and then < _GARBAGE_RATIO[dtype] and now > _ERROR_GROWTH * then


def has_worse_status(new: Result, old: Result) -> bool:
    """Returns whether both fail, and the first has the worse status, such as a crash in place of an exception."""
    return new.status in FAILURES and old.status in FAILURES and FAILURES.index(new.status) > FAILURES.index(old.status)


def covers(old: Result, new: Result) -> bool:
    """Returns whether the new result is wrong only in the ways that the old one is, and not by much more."""
    return not has_worse_status(new, old) and all(covers_finding(old, finding) for finding in faults(new))
