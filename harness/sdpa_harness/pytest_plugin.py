"""Defines the pytest plugin's options and fixtures.

pytest loads this module whenever it starts, so the rest of the harness is imported only if a test or option needs it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from sdpa_harness.option_help import HELP

if TYPE_CHECKING:
    from sdpa_cases import Case
    from sdpa_harness.pytest_run import PytestRun
    from sdpa_harness.results.judge import JudgedCheck
    from sdpa_harness.testing import NameOrCallable

_REPEATABLE = ("case", "model", "patch", "backend", "guard", "require", "known-issues")
_TYPES = {"timeout": float, "repeat": int}
_PYPROJECT = Path("pyproject.toml")
running_tests: list[_RunningTest] = []
_RUN: pytest.StashKey[PytestRun] = pytest.StashKey()
_VERDICTS: pytest.StashKey[list[JudgedCheck]] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("sdpa-harness")
    for name, text in HELP.items():
        action = "append" if name in _REPEATABLE else "store"
        group.addoption(f"--sdpa-{name}", action=action, type=_TYPES.get(name, str), help=text)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    """Moves old results out of --sdpa-out if a conftest.py cannot be imported, since no session starts to do that."""
    try:
        return (yield)
    except BaseException:
        if (option := early_config.known_args_namespace).sdpa_out or _has_settings():
            from sdpa_harness.errors import HarnessError
            from sdpa_harness.results.runs import set_aside
            from sdpa_harness.settings import read_settings

            with contextlib.suppress(HarnessError):
                if out := option.sdpa_out or read_settings().get("out"):
                    set_aside(early_config.invocation_params.dir / out, option.sdpa_baseline)
        raise


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "sdpa_suite(name): the test's suite, unless an option names another")
    config.pluginmanager.register(_ReportHook(config))


class _ReportHook:
    """Forwards test reports. Under xdist, the controller learns only from them that the harness is in use."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (_RUN in self._config.stash or hasattr(report, "sdpa_update")) and not hasattr(self._config, "workerinput"):
            _run(self._config).record(report)


def _run(config: pytest.Config) -> PytestRun:
    if _RUN not in config.stash:
        from sdpa_harness.pytest_run import PytestRun

        config.stash[_RUN] = PytestRun(config)
        config.pluginmanager.register(config.stash[_RUN])
    return config.stash[_RUN]


def _has_settings() -> bool:
    """Spares other projects the harness's imports."""
    return _PYPROJECT.is_file() and b"tool.sdpa" in _PYPROJECT.read_bytes()


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    # This runs before xdist starts its workers, so that a mistake is reported once.
    config = session.config
    if hasattr(config, "workerinput"):
        if config.option.sdpa_out or _has_settings():
            _run(config)  # The PytestRun must exist early enough to see which tests are deselected.
        return
    has_option = any(config.getoption(f"--sdpa-{name}") is not None for name in HELP)
    if has_option or _has_settings():
        from sdpa_harness.errors import HarnessError

        try:
            run = _run(config)  # This reads the settings. They alone start nothing, as no test may use the harness.
            if has_option:
                run.start_reporting()
        except HarnessError as error:
            pytest.exit(f"sdpa-harness: {error}", returncode=2)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    wanted = set(metafunc.fixturenames)
    for marker in metafunc.definition.iter_markers("parametrize"):  # A test may bring its own cases.
        names = marker.args[0] if marker.args else marker.kwargs["argnames"]
        wanted -= {name.strip() for name in (names.split(",") if isinstance(names, str) else names)}
    if "sdpa_case" in wanted:
        cases = _run(metafunc.config).session(metafunc.definition).cases_of_shard()
        metafunc.parametrize("sdpa_case", cases, ids=[case.id for case in cases])
    if "sdpa_check" in wanted:
        checks = _run(metafunc.config).session(metafunc.definition).plan.checks
        metafunc.parametrize("sdpa_check", checks, ids=[check.id for check in checks])


class _RunningTest:
    """The assertions of `sdpa_harness.testing` make their checks through this, so that the run records them."""

    def __init__(self, item: pytest.Item) -> None:
        self._item = item

    def check(self, backend: NameOrCallable, case: Case, guard: NameOrCallable | None) -> JudgedCheck:
        __tracebackhide__ = True
        judged = _run(self._item.config).check(self._item, backend, case, guard)
        self._item.stash[_VERDICTS].append(judged)
        return judged

    def check_model(
        self, model: NameOrCallable, patch: NameOrCallable | None, backend: NameOrCallable | None
    ) -> list[JudgedCheck]:
        __tracebackhide__ = True
        checks = _run(self._item.config).check_model(self._item, model, patch, backend)
        # A model that is wrong without its patch is no expected failure, and one that some backend declines is no skip.
        shipped = [each for each in checks if bool(each.result.guard) == bool(patch)]
        self._item.stash[_VERDICTS] += [each for each in shipped if each.why_expected]
        return checks


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    item.stash[_VERDICTS] = []
    running_tests.append(_RunningTest(item))
    try:
        return (yield)
    finally:
        running_tests.pop()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Skips or xfails a test only after its body has passed, so that none of the test's own errors is hidden."""
    yield
    for judged in sorted(item.stash.get(_VERDICTS, ()), key=lambda judged: judged.verdict):
        if judged.why_expected:
            pytest.xfail(judged.why_expected)
        if judged.result.status != "pass" and not judged.fails_the_job:
            raise pytest.skip.Exception(f"{judged.result.status}: {judged.result.reason}", _use_item_location=True)
