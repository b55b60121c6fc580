"""Provides `assert_conforms`, which asserts in one call that a kernel is right on a case.

The pytest plugin imports this module in every run on the machine, so it imports the rest only when it is called.
"""

from __future__ import annotations

import atexit
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sdpa_cases import Case
    from sdpa_harness.results.judge import JudgedCheck
    from sdpa_harness.runner.session import Session

Given = str | Callable[..., Any]

# While a test runs, the plugin makes its checks, so that pytest's options apply and the results are recorded.
running_tests: list[Callable[[Given, Case, Given | None], JudgedCheck]] = []


def assert_conforms(backend: Given, case: Case | str, *, guard: Given | None = None) -> None:
    """Check one case in a worker process, and raise AssertionError if the kernel is wrong, raises, crashes or hangs.

    Under pytest, a declined case is skipped and a known issue is an expected failure, unless the test raises.
    Elsewhere both just return. If `sdpa_case` lies outside what the kernel declares, the nearest case is checked.

    Args:
        backend: a callable with the signature of `F.scaled_dot_product_attention`, or a backend's name.
        case: a case or its id.
        guard: a decorator of such a callable, or a guard's name.
    """
    from sdpa_cases import Case
    from sdpa_harness.report.causes import failure_lines
    from sdpa_harness.report.sections import printable

    __tracebackhide__ = True
    make = running_tests[-1] if running_tests else _check_without_pytest
    judged = make(backend, Case.from_id(case) if isinstance(case, str) else case, None if guard == "none" else guard)
    if judged.fails_the_job:
        result = judged.result
        title = f"{result.status}: {'-'.join(filter(None, (result.backend, result.guard, result.case)))}"
        raise AssertionError("\n".join(map(printable, [title, *failure_lines(result)])))


def _check_without_pytest(backend: Given, case: Case, guard: Given | None) -> JudgedCheck:
    from sdpa_harness.checks.check import Check
    from sdpa_harness.targets import Target

    session = _standalone_session()
    result = session.run_check(Check(case, Target.of(backend), None if guard is None else Target.of(guard)))
    return session.plan.judge.check(result)


@functools.cache
def _standalone_session() -> Session:
    from sdpa_harness.runner.request import Request
    from sdpa_harness.runner.session import Session

    session = Session(Request())
    atexit.register(session.close)
    return session
