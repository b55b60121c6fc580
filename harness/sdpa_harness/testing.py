"""Provides the assertions for a user's tests: that a kernel is right on one test case, and that a model is right."""

import atexit
import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from sdpa_cases import Case
from sdpa_harness.checks.check import Check
from sdpa_harness.report.causes import failure_lines
from sdpa_harness.report.sections import printable
from sdpa_harness.results.judge import JudgedCheck, Judgement
from sdpa_harness.results.records import EXECUTED, Run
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
        judged = plugin.running_tests[-1].check(backend, case, guard)
    else:
        session = _standalone_session()
        result = session.run_check(Check(case, Target.of(backend), None if guard is None else Target.of(guard)))
        judged = session.plan.judge.check(result)
    _raise_if_failed([judged])


def assert_model_conforms(
    model: NameOrCallable, *, patch: NameOrCallable | None = None, backend: NameOrCallable | None = None
) -> None:
    """Run a model on every available backend, and raise AssertionError if it is wrong as it ships.

    It runs with the patch off and on, and only the patched runs decide. The report has the verdict on the patch.

    Args:
        model: a function that takes a device and returns `(model, inputs)`, or its name as `module:function`.
        patch: a function that is called with the model, or its name.
        backend: the only backend to use, as a name or a callable.
    """
    __tracebackhide__ = True
    plugin = sys.modules.get("sdpa_harness.pytest_plugin")
    if plugin and plugin.running_tests:
        checks = plugin.running_tests[-1].check_model(model, patch, backend)
    else:
        checks = judge_model(Request(), model, patch, backend).checks
    _raise_if_failed(checks)
    shipped = [each.result for each in checks if bool(each.result.guard) == bool(patch)]
    if not any(result.status in EXECUTED for result in shipped):
        raise AssertionError(printable(f"no backend executed {shipped[0].case}: {shipped[0].reason}"))


def judge_model(
    options: Request,
    model: NameOrCallable,
    patch: NameOrCallable | None,
    backend: NameOrCallable | None,
    test_name: str = "",
    open_session: Callable[[Request], Session] = Session,
) -> Judgement:
    """Makes a run of one model, with its patch as the gate. The device, baseline and the like come from `options`."""
    targets = [Target.of(each, test_name) if each else None for each in (model, patch, backend)]
    model_name, patch_name, backend_name = (each.name if each else "" for each in targets)
    request = replace(
        options,
        suite=None,
        case_ids=(),
        values=None,
        shard=None,
        where=(),
        gate=None,
        guards=["none"],
        models=[model_name],
        patches=[patch_name] if patch else [],
        backends=[backend_name] if backend else options.backends,
        required=() if backend else options.required,
        callables={each.name: each for each in targets if each},
    )
    with closing(open_session(request)) as session:
        header, results = session.plan.header, list(session.run_plan())
    header.complete, header.ships_with = True, {session.cases[0].id: [patch_name or None]}
    return Judgement(Run(header, results), session.plan.judge.baseline)


def _raise_if_failed(checks: Sequence[JudgedCheck]) -> None:
    __tracebackhide__ = True
    lines = []
    for result in (each.result for each in checks if each.fails_the_job):
        lines.append(f"{result.status}: {'-'.join(filter(None, (result.backend, result.guard, result.case)))}")
        lines += failure_lines(result)
    if lines:
        raise AssertionError("\n".join(map(printable, lines)))


@functools.cache
def _standalone_session() -> Session:
    session = Session(Request())
    atexit.register(session.close)
    return session
