"""Reruns a failure in a fresh process, to learn whether it depends on an earlier call."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from sdpa_cases import Case
from sdpa_harness.results.records import FAILURES, Finding, Result
from sdpa_harness.runner.messages import Check
from sdpa_harness.runner.worker import Worker

# A fresh process costs seconds on a GPU. Once this many of a backend's failures have stood alone, the rest are trusted.
MAX_NEEDLESS_RERUNS = 8
_EXPLAINED = {"timeout", "stale_memory", "not_repeatable"}


class Confirmer:
    def __init__(self) -> None:
        self._needless: Counter[str] = Counter()

    def confirm(self, worker: Worker, check: Check, failure: Result, history: Sequence[Case]) -> Result:
        """`history` is what the worker's process had run before the check."""
        case = check.case
        if not (history or case.after) or any(finding.kind in _EXPLAINED for finding in failure.findings):
            return failure
        if failure.status != "crash" and not case.after and self._needless[failure.backend] >= MAX_NEEDLESS_RERUNS:
            return failure

        def afresh(after: Case | None) -> Result:
            worker.retire_process()
            return worker.run(replace(check, case=replace(case, after=after)))

        if (alone := afresh(None)).status in FAILURES:
            self._needless[failure.backend] += 1
            return failure if case.after else alone
        for suspect in _suspects(case, history):
            if afresh(suspect).status in FAILURES:
                failure.reproducer = replace(case, after=suspect).id
                failure.findings.append(Finding("earlier_call", f"it passes alone, and fails after {suspect.id}"))
                break
        else:
            message = "it passes alone in a fresh process: it is flaky, or depends on several earlier calls"
            failure.findings.append(Finding("not_reproduced", message))
        worker.retire_process()  # or what the suspect left behind would fail the next checks too
        return failure


def _suspects(case: Case, history: Sequence[Case]) -> list[Case]:
    """Its own earlier call, the first and last of equal shape, and the very last."""
    calls = [replace(call, after=None) for earlier in history for call in earlier.calls()]
    alike = [call for call in calls if _shapes(call) == _shapes(case)]
    return list(dict.fromkeys([*([case.after] if case.after else []), *alike[:1], *alike[-1:], *calls[-1:]]))


def _shapes(case: Case) -> list[tuple[int, ...]]:
    return [case.problem.shape(tensor) for tensor in "qkv"]
