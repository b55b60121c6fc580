"""Reruns a failure in a fresh process, to learn whether it depends on an earlier call."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from sdpa_cases import Case
from sdpa_harness.checks.check import Check
from sdpa_harness.results.failures import symptom
from sdpa_harness.results.records import UNREPEATABLE, Finding, Result
from sdpa_harness.runner.worker import Worker

# A fresh process costs seconds on a GPU. Once this many of a backend's failures have stood alone, the rest are trusted.
MAX_NEEDLESS_RERUNS = 8


class Confirmer:
    def __init__(self) -> None:
        self._needless: Counter[str] = Counter()

    def confirm(self, worker: Worker, check: Check, failure: Result, history: Sequence[Case]) -> Result:
        """Returns the failure, with what reruns show. `history` is what the process had run before the check."""
        case = check.case
        if any(finding.kind in UNREPEATABLE for finding in failure.findings):
            return failure
        is_routine = failure.status != "crash" and not (case.after or failure.is_unjudged)
        if is_routine and self._needless[failure.backend] >= MAX_NEEDLESS_RERUNS:
            return failure

        def afresh(after: Case | None) -> Result:
            worker.retire_process()
            return worker.run(replace(check, case=replace(case, after=after)))

        if _repeats(alone := afresh(None), failure):
            self._needless[failure.backend] += 1
            return failure
        # Where it fails in another way alone, both are kept, so that an excuse for one does not cover the other.
        how = "fails in another way" if alone.findings else "passes"
        for suspect in _suspects(case, history):
            if _repeats(afresh(suspect), failure):
                failure.reproducer = replace(case, after=suspect).id
                failure.findings.append(Finding("earlier_call", f"it {how} alone, and fails after {suspect.id}"))
                break
        else:
            message = f"it {how} alone in a fresh process: it is flaky, or depends on several earlier calls"
            failure.findings.append(Finding("not_reproduced", message))
        seen = set(map(symptom, failure.findings))
        failure.findings += [each for each in alone.findings if symptom(each) not in seen]
        worker.retire_process()  # Otherwise what the suspect left behind would fail the next checks too.
        return failure


def _repeats(rerun: Result, failure: Result) -> bool:
    unexplained = [finding for finding in failure.findings if not finding.known]
    return bool(rerun.findings) and set(map(symptom, unexplained)) <= set(map(symptom, rerun.findings))


def _suspects(case: Case, history: Sequence[Case]) -> list[Case]:
    """Returns earlier calls to try: the case's own, the first and last of equal shape, and the very last."""
    calls = [replace(call, after=None) for earlier in history for call in earlier.calls()]
    alike = [call for call in calls if _shapes(call) == _shapes(case)]
    return list(dict.fromkeys([*([case.after] if case.after else []), *alike[:1], *alike[-1:], *calls[-1:]]))


def _shapes(case: Case) -> list[tuple[int, ...]]:
    return [case.problem.shape(tensor) for tensor in "qkv"]
