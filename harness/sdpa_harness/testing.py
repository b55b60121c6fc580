"""Provides `assert_conforms`, which asserts that an attention kernel matches the reference on one test case."""

import atexit
import functools
import sys
from collections.abc import Callable
from typing import Any

from sdpa_cases import Case
from sdpa_harness.checks.check import Check
from sdpa_harness.report.causes import failure_lines
from sdpa_harness.report.sections import printable
from sdpa_harness.runner.request import Request
from sdpa_harness.runner.session import Session
from sdpa_harness.targets import Target

NameOrCallable = str | Callable[..., Any]


def assert_conforms(backend: NameOrCallable, case: Case | str, *, guard: NameOrCallable | None = None) -> None:
    """Check one case in a worker process, and raise AssertionError if the kernel is wrong, raises, crashes or hangs.

    Under pytest, a declined case is skipped and a known issue is an expected failure, unless the test raises.
    Elsewhere both just return. If the kernel declares no support for `sdpa_case`, the nearest case is checked.

    Args:
        backend: a callable with the signature of `F.scaled_dot_product_attention`, or a backend's name.
        case: a case or its id.
        guard: a decorator of such a callable, or a guard's name.
    """
    __tracebackhide__ = True
    case = Case.from_id(case) if isinstance(case, str) else case
    guard = None if guard == "none" else guard
    plugin = sys.modules.get("sdpa_harness.pytest_plugin")  # The module is loaded only under pytest.
    if plugin and plugin.running_tests:  # Then pytest's options apply, and the result is recorded.
        judged = plugin.running_tests[-1](backend, case, guard)
    else:
        session = _standalone_session()
        result = session.run_check(Check(case, Target.of(backend), None if guard is None else Target.of(guard)))
        judged = session.plan.judge.check(result)
    if judged.fails_the_job:
        result = judged.result
        title = f"{result.status}: {'-'.join(filter(None, (result.backend, result.guard, result.case)))}"
        raise AssertionError("\n".join(map(printable, [title, *failure_lines(result)])))


@functools.cache
def _standalone_session() -> Session:
    session = Session(Request())
    atexit.register(session.close)
    return session
