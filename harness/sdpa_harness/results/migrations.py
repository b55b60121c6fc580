"""Converts runs and baselines of earlier releases to the current records. No other module knows the old formats."""

import re
from collections.abc import Sequence
from typing import cast

from sdpa_cases.suites import is_capture
from sdpa_harness.origins import origin_of
from sdpa_harness.results.failures import ERROR_KINDS
from sdpa_harness.results.known_issues import load_known_issues
from sdpa_harness.results.records import RUN_SCHEMA, Finding, Kind, Result, Run, Status

_ERROR = re.compile(r".*?(?: raised| unusable[^:]*:) (?P<error>\w.*)")
_COUNT = re.compile(r"\(([0-9,]+) of [0-9,]+ elements are over\)")
_MEASURED = ("mismatch", "bias", "noise")  # A check's ratio is the largest of these findings' ratios.
_WITHOUT_A_TENSOR = (
    *(*ERROR_KINDS, "timeout", "out_of_bounds_write", "wrong_kernel", "accepted_invalid", "buffer_moved"),
    *("dropout_rate", "dropout_scale", "dropout_correlated", "dropout_frozen"),
)
_KIND_OF_STATUS: dict[Status, Kind] = {"fail": "mismatch", "error": "exception", "timeout": "timeout", "crash": "crash"}


def upgrade_run(run: Run) -> Run:
    header = run.header
    for result in run.results:
        if result.is_wrong:
            upgrade_result(result)
    if header.schema < RUN_SCHEMA:
        if ids := {finding.known for result in run.results for finding in result.findings if finding.known}:
            header.issues = {issue.id: issue.note for issue in load_known_issues() if issue.id in ids}
        if header.suite and is_capture(header.suite):
            for result in run.results:
                is_named = result.backend in ("default", *header.required) or origin_of(result.backend).is_users_code
                result.captured = "asked" if is_named and result.guard is None else "extra"
    header.schema = RUN_SCHEMA
    return run


def upgrade_result(result: Result) -> Result:
    """Fills in the fields of each finding that used to be only in its message, or only on the whole check."""
    if not result.findings:
        result.findings = [Finding(_KIND_OF_STATUS[result.status], "")]
    findings_name_issues = any(finding.known for finding in result.findings)
    for finding in result.findings:
        if not findings_name_issues:
            finding.known = result.known
        if finding.error is None and finding.kind in ERROR_KINDS and (parts := _ERROR.match(finding.message)):
            finding.error = parts["error"]
        if finding.count is None and (count := _COUNT.search(finding.message)):
            finding.count = int(count[1].replace(",", ""))
        if finding.ratio is None and finding.kind in _MEASURED and (result.ratio or 0) >= 1:
            finding.ratio = result.ratio
    return result


def old_baseline_findings(
    kinds: Sequence[str], wrong: Sequence[str], found: Sequence[str], errors: Sequence[str]
) -> list[Finding]:
    """Schema 1 listed `kinds` and `wrong` tensors apart. Schema 2 added `found`, as "kind:tensor", and `errors`."""
    pairs = [(kind, tensor) for kind, _, tensor in (each.partition(":") for each in found)]
    if not found:
        for kind in kinds:
            tensors = wrong if wrong and kind not in _WITHOUT_A_TENSOR else [""]
            pairs += [(kind, tensor) for tensor in tensors]
    findings = [Finding("exception", error) for error in errors]
    for kind, tensor in pairs:
        if not (kind == "exception" and errors):
            findings.append(Finding(cast(Kind, kind), "", tensor or None))
    return findings
