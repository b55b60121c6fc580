"""Implements `--minutes`: it puts the checks that cover most first, stops between cases, and says what was reached."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from sdpa_cases import Case, suite
from sdpa_cases.coverage.order import Pairs
from sdpa_harness.checks.check import Check
from sdpa_harness.results.records import EXECUTED, Reach, Result
from sdpa_harness.runner.worker import BackendFacts, Worker

RunChecks = Callable[[Worker, Sequence[Check]], Iterable[Result]]


class TimeLimit:
    def __init__(
        self, minutes: float, started: float, checks: Sequence[Check], backends: Mapping[str, BackendFacts]
    ) -> None:
        """`started` is a reading of `time.monotonic`."""
        self._minutes, self._deadline, self._has_stopped = minutes, started + 60 * minutes, False
        self._backends = backends
        self._checks: dict[Case, list[Check]] = {}
        for check in checks:
            self._checks.setdefault(check.case, []).append(check)
        self._pairs = Pairs({case: _takers(case, own, backends) for case, own in self._checks.items()})

    def ordered(self) -> list[Check]:
        cases = self._pairs.most_first({case: len(own) for case, own in self._checks.items()}, set(suite("smoke")))
        return [check for case in cases for check in self._checks[case]]

    def limited(self, run: RunChecks) -> RunChecks:
        """Wraps `run` to start no case after the deadline. A case that has started ends, so its guards are judged."""

        def run_in_time(worker: Worker, checks: Sequence[Check]) -> Iterator[Result]:
            for _, of_one_case in itertools.groupby(checks, key=lambda check: check.case):
                if time.monotonic() >= self._deadline:
                    self._has_stopped = True
                    return
                yield from run(worker, list(of_one_case))

        return run_in_time

    def reach(self, results: Iterable[Result]) -> Reach | None:
        """Returns None unless the deadline kept a check from running. Only what was executed counts."""
        if not self._has_stopped:
            return None
        status = {result.key: result.status for result in results}
        unguarded = [check for own in self._checks.values() for check in own if check.guard is None]
        ran = {check.case for check in unguarded if status.get(check.key) in EXECUTED}
        passed = [check for check in unguarded if status.get(check.key) == "pass"]
        return Reach(
            minutes=self._minutes,
            cases=len(ran),
            planned_cases=len(self._checks),
            pairs=self._pairs.count_for(
                (check.case, name) for check in passed for name in _takers(check.case, [check], self._backends)
            ),
            planned_pairs=self._pairs.count(self._checks),
        )


def _takers(case: Case, checks: Iterable[Check], backends: Mapping[str, BackendFacts]) -> set[str]:
    """Returns the backends that may take the case. Those that take every call have the same pairs, and count as one."""
    offered = {check.backend.name: backends[check.backend.name] for check in checks}
    able = {name: facts for name, facts in offered.items() if not (facts.why_unavailable or case.id in facts.declined)}
    return {"math" if facts.takes_every_call else name for name, facts in able.items()}
