"""Checks random cases until time is up. If a backend declines (does not support) a case, simpler ones are tried."""

import itertools
import time
import zlib
from collections.abc import Generator, Iterator
from typing import Any

from sdpa_cases import Case
from sdpa_cases.case import changed
from sdpa_cases.generate import random_case, with_random_features
from sdpa_harness.checks.check import Check
from sdpa_harness.results.records import Result
from sdpa_harness.runner.session import Session, map_over_workers
from sdpa_harness.runner.worker import Worker
from sdpa_harness.targets import Target

_UNSIMPLIFIED_EVERY = 5  # One case in this many is not simplified.
# Each change removes something that fused kernels commonly decline.
_SIMPLIFICATIONS: tuple[dict[str, Any], ...] = (
    {"rank": 4, "broadcast": "none"},
    {"dropout": 0.0},
    {"grads": "qkv"},
    *({f"{tensor}_layout": "bshd"} for tensor in "qkv"),
    {"mask_layout": "contiguous"},
    {"dtype": "bf16"},
    {"head_dim": 64, "v_dim": 64},
    {"mask": "none"},
    {"heads": 2, "kv_heads": 2},
    {"causal": False},
)


def fuzz(session: Session, seed: int, seconds: float, count: int | None = None) -> Generator[Result, None, None]:
    """Yields the results of random cases, which depend only on the seed and on what the backends decline."""
    deadline = time.monotonic() + seconds
    backends = list(dict.fromkeys(check.backend.name for check in session.plan.checks))
    limited = [name for name in backends if not session.backends[name].supports_every_call] or backends

    def check_one(worker: Worker, number: int) -> Iterator[Result]:
        # The backends take turns: the case is simplified until this turn's backend supports it.
        round_number, turn = divmod(number, len(limited))
        backend, drawn = limited[turn], random_case(seed, number)
        if round_number % 2:
            drawn = with_random_features(drawn, session.backends[backend].features) or drawn
        may_simplify = round_number % _UNSIMPLIFIED_EVERY and drawn.problem.invalid == "none"
        for case in itertools.chain([drawn], simpler_cases(drawn) if may_simplify else ()):
            (result,) = session.run_on(worker, [Check(case, Target(backend))])
            if result.status != "unsupported":
                break
        else:  # The backend may have declared limits that no simplification meets.
            if nearest := worker.nearest(Target(backend), [drawn])[0]:
                case = nearest
                (result,) = session.run_on(worker, [Check(case, Target(backend))])
        yield result
        yield from session.run_on(worker, [Check(case, Target(name)) for name in backends if name != backend])

    numbers = itertools.takewhile(lambda _: time.monotonic() < deadline, range(count or 2**32))
    return map_over_workers(numbers, session.workers(), check_one)


def simpler_cases(case: Case) -> Iterator[Case]:
    """Yields variants of a case: first with each simplification alone, and then with them applied cumulatively."""
    start = zlib.crc32(case.id.encode()) % len(_SIMPLIFICATIONS)
    changes = [{"v_dim": case.problem.head_dim}, *_SIMPLIFICATIONS[start:], *_SIMPLIFICATIONS[:start]]
    changes = [change for change in changes if case.problem.grads or "grads" not in change]
    alone = [changed(case, **change) or case for change in changes]
    together = itertools.accumulate(changes, lambda base, change: changed(base, **change) or base, initial=case)
    yield from (each for each in dict.fromkeys([*alone, *together]) if each != case)
