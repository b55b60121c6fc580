"""The harness's part in one pytest run. Under xdist, workers check and the controller reports."""

import io
import os
import shlex
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import msgspec
import pytest

from sdpa_cases import Case
from sdpa_harness.errors import HarnessError
from sdpa_harness.report.formats import write_reports
from sdpa_harness.report.summary import Review, Summary
from sdpa_harness.report.terminal import plain_console, print_summary
from sdpa_harness.results.baseline import find_baseline
from sdpa_harness.results.parts import mismatch
from sdpa_harness.results.policy import Policy
from sdpa_harness.results.records import CheckKey, Result, RunHeader
from sdpa_harness.results.run_file import RunRecorder
from sdpa_harness.runner.messages import Check
from sdpa_harness.runner.request import Request
from sdpa_harness.runner.session import Session
from sdpa_harness.runner.worker import DEFAULT_TIMEOUT


class PytestRun:
    def __init__(self, config: pytest.Config) -> None:
        option, folder = config.option, config.invocation_params.dir
        request = Request(
            suite=option.sdpa_suite,
            case_ids=option.sdpa_case or (),
            backends=option.sdpa_backend or (),
            guards=option.sdpa_guard or (),
            device=option.sdpa_device,
            required=option.sdpa_require or (),
            gate=option.sdpa_gate,
            baseline=option.sdpa_baseline,
            known_issues=[folder / path for path in option.sdpa_known_issues or ()],
            values=option.sdpa_values,
            shard=option.sdpa_shard,
            timeout=DEFAULT_TIMEOUT if option.sdpa_timeout is None else option.sdpa_timeout,
        )
        self._config = config
        worker = getattr(config, "workerinput", {})
        slot = int("0" + "".join(filter(str.isdigit, worker.get("workerid", ""))))
        self._session = Session(request, sessions_on_machine=worker.get("workercount", 1), first_slot=slot)
        self._owes_header = bool(worker)
        self._reporting = False
        self._recorded: set[CheckKey] = set()
        config.add_cleanup(self._session.close)
        self._out: Path | None = folder / option.sdpa_out if option.sdpa_out else None
        self._recorder: RunRecorder | None = None
        self._summary: Summary | None = None
        self._fault: str | None = None
        self._news: list[Any] = []  # results and faults of the running test, on their way to the controller

    def start_reporting(self) -> None:
        self._reporting = True
        if all(spec.rpartition("*")[2] == "popen" for spec in self._config.getoption("tx", None) or ()):
            self._adopt(self._session.plan.header)  # otherwise the devices are elsewhere, and a worker sends the header
        if self._config.pluginmanager.has_plugin("dsession"):
            self._session.close()  # xdist's workers have their own, and this one would hold GPU memory

    def _adopt(self, header: RunHeader) -> None:
        if self._recorder is None:
            self._recorder = RunRecorder(header, self._out)
        elif why := mismatch(header, self._recorder.run.header):
            self._fault = f"the workers differ: one has {why}"

    def cases(self, name: str | None = None) -> list[Case]:
        """`name` is the suite that a test's marker asks for. The options outrank it."""
        request = self._session.request
        cases = self._session.cases if request.suite or request.case_ids else Request(suite=name).cases()
        problems = set(list(dict.fromkeys(case.problem for case in cases))[request.shard_slice()])
        return [case for case in cases if case.problem in problems]

    def checks(self) -> list[Check]:
        return self._session.plan.checks

    def check(self, item: pytest.Item, check: Check) -> tuple[Result, Policy]:
        __tracebackhide__ = True
        try:
            result = self._session.run_check(check)
        except HarnessError as error:
            self._news.append(str(error))
            raise error.with_traceback(None) from None
        if result.rerun and any(target and target.pickled for target in (check.backend, check.guard)):
            result.rerun = self._rerun_command(item, result)  # a test's callable may have no importable name
        if self._owes_header:
            self._news.append(msgspec.to_builtins(self._session.plan.header))
            self._owes_header = False
        self._news.append(msgspec.to_builtins(result))
        return result, self._session.plan.policy

    def _rerun_command(self, item: pytest.Item, result: Result) -> str:
        case_id = result.reproducer or result.case
        test = f"{os.path.relpath(item.path, self._config.invocation_params.dir)}::{item.nodeid.partition('::')[2]}"
        words = ["pytest", test.replace(result.case, case_id), f"--sdpa-case={case_id}"]
        for name in ("device", "timeout"):
            if value := self._config.getoption(f"--sdpa-{name}"):
                words.append(f"--sdpa-{name}={value}")
        return shlex.join(words)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        if self._news:
            report.sdpa_news, self._news = self._news, []  # xdist carries a report's attributes along
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for news in getattr(report, "sdpa_news", ()):
            if isinstance(news, str):
                self._fault = f"the harness failed: {news}"
            elif self._reporting and "schema" in news:
                self._adopt(msgspec.convert(news, RunHeader))
            elif self._recorder:
                self._record(self._recorder, msgspec.convert(news, Result))

    def _record(self, recorder: RunRecorder, result: Result) -> None:
        if result.key not in self._recorded:  # two tests may make the same check
            self._recorded.add(result.key)
            recorder.add(result)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if not self._reporting or self._config.option.collectonly:
            return
        if self._recorder is None:
            print(f"\nsdpa-harness: {self._fault or 'no worker made a check'}", file=sys.stderr)
            session.exitstatus = 2
            return
        stopped_at_limit = 0 < (self._config.option.maxfail or 0) <= session.testsfailed
        if exitstatus == pytest.ExitCode.INTERRUPTED and not stopped_at_limit:
            self._fault = self._fault or "the run was interrupted"
        run = self._recorder.finish(complete=not (self._fault or stopped_at_limit))
        environment = run.header.environment
        baseline = find_baseline(self._session.request.baseline, environment.platform)
        policy = self._session.policy(environment, baseline).gated(self._recorded)
        if not (run.results or self._fault or policy.required or self._out):
            return  # the tests only borrowed the cases
        review = Review.of(run, policy, self._fault)
        self._summary = review.summary
        if self._out:
            write_reports([review], self._out)
        if self._summary.outcome.exit_code == 2:
            session.exitstatus = 2

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._summary:
            text = io.StringIO()
            print_summary(self._summary, plain_console(text))
            terminalreporter.section("sdpa-harness")
            terminalreporter.write(text.getvalue())
