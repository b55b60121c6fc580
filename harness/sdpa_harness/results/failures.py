"""Says when two failures are the same, and when one has outgrown the other.

Confirming, baselines, guard verdicts, groups, shrinking and history all ask here.
"""

import functools
import math
import re
from typing import NamedTuple

from sdpa_harness.results.records import FAILURES, GRADIENTS, LESSER, Finding, Kind, Result, case_of

# One fault shows as any of these, by the luck of the values.
WRONG_NUMBERS: tuple[Kind, ...] = ("mismatch", "nonfinite", "bias", "noise", "weights_sum", "dv_sum", "hidden_keys")
# These say when the other findings show, and are no fault themselves.
CIRCUMSTANCES: tuple[Kind, ...] = ("earlier_call", "not_reproduced")
ERROR_KINDS = ("exception", "crash", "not_capturable", "process_state")  # Their words tell one from another.
_MAX_LENGTH = 160
_DTYPE = r"\b(?:torch\.|c10::)?(?:b?float\d*|half|double(?! free)|bf16|fp(?:16|32|64))\b"
_HASH = r"(?<![a-z0-9])(?:(?=[a-z]*\d)[a-z0-9]{8,}|[a-f]{8,})(?:-[0-9a-f]{4,})*(?![A-Za-z0-9])"
_NO_CODE = "".join(f"(?<!{word})" for word in ("[Ee]rror ", "rrno ", "[Cc]ode[ =]", "[Cc]ode: ", "tatus[ =]"))
# The same error quotes other paths, dtypes, generated names, addresses, sizes and shapes on another case.
_PARTICULARS = [
    (re.compile(r"(?<![\w/:])(?:/[\w.+-]+){2,}"), "<path>"),
    (re.compile(_DTYPE, re.IGNORECASE), "<dtype>"),
    (re.compile(_HASH), "#"),
    (re.compile(rf"\b0x[0-9a-f]+|(?<![\w#-]){_NO_CODE}-?\d+(?:[.x]\d+|e[-+]?\d+)*|(?<=[a-z]-)\d+"), "#"),
    (re.compile(r"#(?:, ?#)*(?:,(?=\)))?"), "#"),
]
_MEMORY_SIGNALS = re.compile(r"signal \d+ \((?:Abort|Bus error|Segmentation fault).*")  # Which one strikes is luck.

_ERROR_GROWTH, _COUNT_GROWTH = 3, 2
_COUNT_SLACK = 4  # Other roundings push a few more elements over their budgets.
_RANKS = {"nonfinite": 3, "mismatch": 2, "bias": 0, "noise": 0}  # The invariants have rank 1.
# An error of this many budgets is as large as the values themselves. Beyond that, its size is chance.
_GARBAGE = {"bf16": 2**7, "fp16": 2**10, "fp32": 2**23, "fp64": 2**52}


class Failure(NamedTuple):
    """The identity of a failed check."""

    symptom: str
    known: str | None


@functools.lru_cache(maxsize=2**12)
def without_particulars(error: str) -> str:
    for pattern, placeholder in _PARTICULARS:
        error = pattern.sub(placeholder, error)
    return error[:_MAX_LENGTH]


def error_words(finding: Finding) -> str:
    """Returns the words of an error or crash that do not depend on the case. They are for comparing, not for people."""
    if finding.kind not in ERROR_KINDS:
        return ""
    if finding.error is None:
        return _MEMORY_SIGNALS.sub("a memory fault", finding.message)
    return without_particulars(finding.message.removesuffix(finding.error)) + without_particulars(finding.error)


def symptom(finding: Finding) -> str:
    """Returns text that is equal for the findings of one fault, on any case."""
    if finding.kind not in WRONG_NUMBERS:
        return f"{finding.kind}: {error_words(finding)}".removesuffix(": ")
    tensor = finding.tensor or "out"
    return f"wrong {'gradients' if tensor in GRADIENTS else 'output' if tensor == 'out' else tensor}"


def faults(result: Result) -> list[Finding]:
    """Returns the findings, without those that only say when the others show."""
    return [each for each in result.findings if each.kind not in CIRCUMSTANCES] or result.findings


def main_finding(result: Result) -> Finding:
    """A new fault comes before a known one, and a cause before the wrong numbers that it leads to."""
    return min(
        faults(result),
        key=lambda each: (bool(each.known), each.kind in LESSER, each.kind in WRONG_NUMBERS, each.tensor != "out"),
    )


def failure_of(result: Result) -> Failure | None:
    if not result.findings:
        return None
    finding = main_finding(result)
    return Failure(symptom(finding), finding.known)


def error_of(finding: Finding) -> float | None:
    """Returns the error in budgets, or None if the finding has no size."""
    return math.inf if finding.kind == "nonfinite" or isinstance(finding.found, str) else finding.ratio


def is_alike(old: Finding, new: Finding) -> bool:
    """Returns whether both show one fault in one tensor. Words that the old one never recorded are not compared."""
    return old.tensor == new.tensor and f"{symptom(new)}: ".startswith(f"{symptom(old)}: ")


def holds(old: Result, finding: Finding) -> bool:
    """Returns whether the old result has this finding, and about as large or larger."""
    garbage = _GARBAGE[case_of(old.case).problem.dtype]
    return any(is_alike(each, finding) and not _has_grown(each, finding, garbage) for each in old.findings)


def _has_grown(old: Finding, new: Finding, garbage: float) -> bool:
    old_rank, new_rank = _RANKS.get(old.kind, 1), _RANKS.get(new.kind, 1)
    if new_rank > old_rank:
        return True
    if new_rank == 0 < old_rank:  # No element is over its budget any more.
        return False
    if old.count and new.count and new.count > _COUNT_GROWTH * old.count + _COUNT_SLACK:
        return True
    then, now = error_of(old), error_of(new)
    return then is not None and now is not None and then < garbage and now > _ERROR_GROWTH * then


def is_graver(new: Result, old: Result) -> bool:
    """Returns whether both fail, and the new status is the worse one."""
    return new.status in FAILURES and old.status in FAILURES and FAILURES.index(new.status) > FAILURES.index(old.status)


def covers(old: Result, new: Result) -> bool:
    """Returns whether the new result is wrong in no other way than the old one, and not much more."""
    return not is_graver(new, old) and all(holds(old, finding) for finding in faults(new))
