"""One call that asserts that a kernel conforms on a case."""

import atexit
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import pytest

from sdpa_cases import Case
from sdpa_harness.report.summary import failure_lines, printable
from sdpa_harness.results.policy import Policy
from sdpa_harness.results.records import Result
from sdpa_harness.runner.messages import Check, Target
from sdpa_harness.runner.request import Request
from sdpa_harness.runner.session import Session

Checker = Callable[[Check], tuple[Result, Policy]]

# Set by the pytest plugin while a test runs, so that its options apply and its results are recorded.
active_checker: ContextVar[Checker] = ContextVar("active_checker")


def assert_conforms(
    backend: str | Callable[..., Any], case: Case | str, *, guard: str | Callable[..., Any] | None = None
) -> None:
    """Check one case in a worker process, and raise AssertionError if the kernel is wrong, raises, crashes or hangs.

    Under pytest, a declined case is skipped and a known issue is an expected failure. Elsewhere both just return.

    Args:
        backend: a callable with the signature of `F.scaled_dot_product_attention`, or a backend's name.
        case: a case or its id.
        guard: a decorator of such a callable, or a guard's name.
    """
    __tracebackhide__ = True
    check = Check(
        Case.from_id(case) if isinstance(case, str) else case,
        Target.of(backend),
        None if guard is None or guard == "none" else Target.of(guard),
    )
    checker = active_checker.get(None)
    result, policy = checker(check) if checker else _check_without_pytest(check)
    if policy.blames(result):
        raise AssertionError("\n".join(map(printable, [f"{result.status}: {check.id}", *failure_lines(result)])))
    if checker and result.findings:
        pytest.xfail(policy.excuse(result) or "")
    if checker and result.status != "pass":
        pytest.skip(f"{result.status}: {result.reason}")


def _check_without_pytest(check: Check) -> tuple[Result, Policy]:
    session = _standalone_session()
    return session.run_check(check), session.plan.policy


@functools.cache
def _standalone_session() -> Session:
    session = Session(Request())
    atexit.register(session.close)
    return session
