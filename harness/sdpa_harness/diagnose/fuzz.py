"""Checks random cases from the whole space until time is up."""

import itertools
import time
from collections.abc import Generator, Iterator

from sdpa_cases import Case
from sdpa_cases.sampling import with_features
from sdpa_cases.wild import tamer_cases, wild_case
from sdpa_harness.checks.check import Check, Target
from sdpa_harness.results.records import Result
from sdpa_harness.runner.session import Session
from sdpa_harness.runner.worker import Worker
from sdpa_harness.workers.pool import spread

_UNTAMED = 5  # One case in this many stays as it is drawn.


def fuzz(session: Session, seed: int, seconds: float, count: int | None = None) -> Generator[Result, None, None]:
    """Yields the results of random cases, which depend only on the seed and on what the backends decline."""
    deadline = time.monotonic() + seconds
    backends = list(dict.fromkeys(check.backend.name for check in session.plan.checks))
    choosy = [name for name in backends if not session.backends[name].takes_every_call] or backends

    def check_one(worker: Worker, number: int) -> Iterator[Result]:
        # The backends take turns: the case is simplified until this turn's backend takes it.
        aim, drawn = choosy[number % len(choosy)], wild_case(seed, number)
        if number // len(choosy) % 2:
            drawn = with_features(drawn, session.backends[aim].features) or drawn
        tamable = number // len(choosy) % _UNTAMED and drawn.problem.invalid == "none"
        cases: Iterator[Case] = itertools.chain([drawn], tamer_cases(drawn) if tamable else ())
        for case in cases:
            (result,) = session.run_on(worker, [Check(case, Target(aim))])
            if result.status != "unsupported":
                break
        else:  # It may have declared limits that no simplification meets.
            if moved := worker.nearest(Target(aim), [drawn])[0]:
                (result,) = session.run_on(worker, [Check(case := moved, Target(aim))])
        yield result
        yield from session.run_on(worker, [Check(case, Target(name)) for name in backends if name != aim])

    numbers = itertools.takewhile(lambda _: time.monotonic() < deadline, range(count or 2**32))
    return spread(numbers, session.workers(), check_one)
