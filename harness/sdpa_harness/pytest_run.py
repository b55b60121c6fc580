"""Runs and records the kernel checks of one pytest run. Under xdist, workers run them and the controller reports."""

import contextlib
import dataclasses
import io
import os
import re
import shlex
import sys
import zlib
from collections.abc import Generator, Sequence
from typing import Any

import msgspec
import pytest

from sdpa_cases import Case
from sdpa_harness.checks.check import Check
from sdpa_harness.errors import HarnessError
from sdpa_harness.origins import origin_of
from sdpa_harness.report.briefing import Briefing
from sdpa_harness.report.formats import write_reports
from sdpa_harness.report.summary import RunReport
from sdpa_harness.report.terminal import plain_console, print_summary
from sdpa_harness.results.baseline import find_baseline
from sdpa_harness.results.judge import JudgedCheck, Judgement
from sdpa_harness.results.records import EXECUTED, CheckKey, Gates, Result, RunHeader
from sdpa_harness.results.runs import RunRecorder, claim_folder, header_mismatch, join_gates, set_aside
from sdpa_harness.runner.request import Request
from sdpa_harness.runner.session import Session
from sdpa_harness.settings import SETTINGS_FILE, read_settings, with_settings
from sdpa_harness.targets import Target
from sdpa_harness.testing import NameOrCallable, judge_model

_SOME_TESTS = "pytest ran only some of its tests"


class _Update(msgspec.Struct):
    """What a test's report carries from the process that ran the test to the process that writes the summary."""

    headers: list[RunHeader] = []
    results: list[Result] = []
    origins: dict[str, str] = {}  # Each backend's name varies with the test, so it is mapped to its definition.
    ships_with: Gates = {}
    a_check_failed: bool = False
    skips_a_case: bool = False
    why_partial: str | None = None
    fault: str | None = None


class PytestRun:
    def __init__(self, config: pytest.Config) -> None:
        self._config, option = config, config.option
        given = {name[5:]: value for name, value in vars(option).items() if name.startswith("sdpa_")}
        self._settings = read_settings(config.invocation_params.dir / SETTINGS_FILE)
        self._options = with_settings(given, self._settings) | {"minutes": None}
        self._may_use_markers = not (given["suite"] or given["case"])
        out = None if option.collectonly else self._options.get("out")
        self._out = config.invocation_params.dir / out if out else None
        self._sessions: dict[str | None, Session] = {}  # There is a session for each suite that a marker names.
        self._sent: set[str | None] = set()  # The headers of these suites have been sent.
        self._update, self._received = _Update(), _Update()
        self._made: dict[CheckKey, list[Check]] = {}  # The running test has made these checks.
        self._files_with_deselected: set[object] = set()
        only_some = config.getoption("lf", False) or config.getoption("stepwise", False)
        self._why_partial = _SOME_TESTS if only_some or any("::" in word for word in config.args) else None
        self._reporting = False  # Without an option, the harness prints a summary only if the run is incomplete.
        self._recorder: RunRecorder | None = None
        self._report: RunReport | None = None

    def _claim_folder(self) -> None:
        claim, self._reporting = contextlib.ExitStack(), True
        claim.enter_context(claim_folder(self._out, inputs=[self._options.get("baseline")]))
        self._config.add_cleanup(claim.close)

    def start_reporting(self) -> None:
        self._claim_folder()
        session = self.session()
        # With remote devices, only a worker can make the plan. Otherwise it is made here, to report errors once.
        if all(spec.rpartition("*")[2] == "popen" for spec in self._config.getoption("tx", None) or ()):
            self._recorder = RunRecorder(session.plan.header, self._out)
        session.close()  # It would hold GPU memory, while xdist's workers and marked tests use other sessions.

    def session(self, node: pytest.Item | None = None) -> Session:
        """Returns the session of the suite that the test's marker names, unless an option names another."""
        options, marker = self._options, node and node.get_closest_marker("sdpa_suite")
        if marker and self._may_use_markers:
            options = with_settings({"suite": next(iter((*marker.args, *marker.kwargs.values())), None)}, options)
        if (suite := options.get("suite")) not in self._sessions:
            self._sessions[suite] = self._open_session(Request.from_options(options))
            self._config.add_cleanup(self._sessions[suite].close)
        return self._sessions[suite]

    def _open_session(self, request: Request) -> Session:
        worker = getattr(self._config, "workerinput", {})
        slot = int("0" + "".join(filter(str.isdigit, worker.get("workerid", ""))))
        return Session(request, sessions_on_machine=worker.get("workercount", 1), first_slot=slot)

    def check(
        self, item: pytest.Item, backend: NameOrCallable, case: Case, guard: NameOrCallable | None
    ) -> JudgedCheck:
        """Runs the check, and any that the session adds for a declined case. Returns the one with the worst verdict."""
        __tracebackhide__ = True
        session, params = self.session(item), item.callspec.params if hasattr(item, "callspec") else {}
        test_name = re.sub(f"-?{re.escape(case.id)}-?", "", item.name).removesuffix("[]")
        check = Check(case, Target.of(backend, test_name), Target.of(guard, test_name) if guard else None)
        check = self._with_unique_name(check)
        is_planned = "sdpa_check" in params and params["sdpa_check"].key == check.key
        of_suite = is_planned or session.is_suite_case(params.get("sdpa_case"))
        try:
            results = [session.run_check(params["sdpa_check"])] if is_planned else session.run_fitted(check)
        except HarnessError as error:
            self._update.fault = f"the harness failed: {error}"
            raise error.with_traceback(None) from None
        for result in results:
            if result.rerun and any(target and target.pickled for target in (check.backend, check.guard)):
                result.rerun = self._rerun_command(item, result, case)  # A test's callable may have no importable name.
        self._send(item, session.plan.header.suite if of_suite else None, results)
        if origin_of(check.backend.name).is_users_code:
            self._update.origins[check.backend.name] = check.backend.defined_at or check.backend.name
        worst = min(map(session.plan.judge.check, results), key=lambda judged: judged.verdict)
        self._update.a_check_failed |= worst.fails_the_job
        return worst

    def check_model(
        self, item: pytest.Item, model: NameOrCallable, patch: NameOrCallable | None, backend: NameOrCallable | None
    ) -> list[JudgedCheck]:
        __tracebackhide__ = True
        shard = self.session(item).request.shard_slice()
        if zlib.crc32(item.nodeid.encode()) % shard.step != shard.start:
            self._send(item, None, [])  # All shards must store the same suite.
            pytest.skip("another shard has this model")
        try:
            judgement = judge_model(self.session(item).request, model, patch, backend, item.name, self._open_session)
        except HarnessError as error:
            self._update.fault = str(error)
            raise error.with_traceback(None) from None
        for result in judgement.run.results:
            if result.rerun and any(map(callable, (model, patch, backend))):
                result.rerun = shlex.join(["pytest", self._path_of(item)])
        self._send(item, None, judgement.run.results)
        self._update.ships_with = join_gates(self._update.ships_with, judgement.run.header.ships_with)
        self._update.a_check_failed |= any(each.fails_the_job for each in judgement.checks)
        return judgement.checks

    def _send(self, item: pytest.Item, suite: str | None, results: list[Result]) -> None:
        if suite not in self._sent:
            self._sent.add(suite)
            self._update.headers.append(msgspec.structs.replace(self.session(item).plan.header, suite=suite))
        self._update.results += results
        self._update.why_partial = _SOME_TESTS if item.path in self._files_with_deselected else self._why_partial

    def _path_of(self, item: pytest.Item) -> str:
        return f"{os.path.relpath(item.path, self._config.invocation_params.dir)}::{item.nodeid.partition('::')[2]}"

    def _with_unique_name(self, check: Check) -> Check:
        """Two lambdas in one test have the same name, so the second gets a number."""
        alike = self._made.setdefault(check.key, [])
        if check not in alike:
            alike.append(check)
        if (number := alike.index(check) + 1) == 1:
            return check
        role = "backend" if check.backend != alike[0].backend else "guard"
        target = getattr(check, role)
        return dataclasses.replace(check, **{role: dataclasses.replace(target, name=f"{target.name}#{number}")})

    def _rerun_command(self, item: pytest.Item, result: Result, asked: Case) -> str:
        header, case_id = self.session(item).plan.header, result.reproducer or result.case
        options = [("case", case_id), *header.options(result), ("baseline", header.baseline)]
        words = (f"--sdpa-{name}={value}" for name, value in options if value and name not in ("backend", "guard"))
        return shlex.join(["pytest", self._path_of(item).replace(asked.id, case_id), *words])

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        for item in items:
            self._files_with_deselected.add(item.path)
            names = {*vars(getattr(item, "module", None) or object), *getattr(item, "fixturenames", ())}
            if names & {"assert_conforms", "assert_model_conforms", "sdpa_harness", "sdpa_case", "sdpa_check"}:
                self._why_partial = _SOME_TESTS

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._why_partial = f"pytest could not collect {report.nodeid}"
            if not self._reporting and not hasattr(self._config, "workerinput"):
                set_aside(self._out, self._options.get("baseline"))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Function) -> Generator[None, Any, Any]:
        report = yield
        if report.skipped and not self._update.results:
            self._update.skips_a_case = bool({"sdpa_case", "sdpa_check"} & set(getattr(item, "fixturenames", ())))
        if self._update != _Update():
            report.sdpa_update = msgspec.to_builtins(self._update)  # xdist carries a report's attributes along.
        self._update, self._made = _Update(), {}
        return report

    def record(self, report: pytest.TestReport) -> None:
        """Records the results that a test's report carries. Under xdist, only the controller calls this method."""
        update, received = msgspec.convert(getattr(report, "sdpa_update", {}), _Update), self._received
        if self._settings and not self._reporting and (update.headers or update.fault):
            try:
                self._claim_folder()
            except HarnessError as error:
                pytest.exit(f"sdpa-harness: {error}", returncode=2)
        for header in update.headers:
            if self._recorder is None:
                self._recorder = RunRecorder(header, self._out)
            first = next((each for each in received.headers if each.suite == header.suite), header)
            if why := header_mismatch(header, first):
                received.fault = f"the workers differ: one has {why}"
            received.headers.append(header)
        for result in update.results:
            assert self._recorder
            self._recorder.add(result)
        received.origins |= update.origins
        received.ships_with = join_gates(received.ships_with, update.ships_with)
        received.skips_a_case |= update.skips_a_case
        if self._reporting and not received.fault:
            received.fault = update.fault
        self._why_partial = update.why_partial or self._why_partial
        if report.failed and not update.a_check_failed:  # The xdist worker may have died, for instance.
            self._why_partial = f"{report.nodeid} failed, and not by a check"

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._config.option.collectonly or hasattr(self._config, "workerinput"):
            return
        fault, recorder = self._received.fault, self._recorder
        if recorder is None:
            if self._reporting:
                print(f"\nsdpa-harness: {fault or 'no worker made a check'}", file=sys.stderr)
                session.exitstatus = 2
            return
        header = recorder.run.header = self._header(recorder)
        header.stopped_at_failures = 0 < (self._config.option.maxfail or 0) <= session.testsfailed and not fault
        if exitstatus not in (0, 1, pytest.ExitCode.NO_TESTS_COLLECTED) and not header.stopped_at_failures:
            fault = fault or self._why_partial or "it was interrupted"
        if not (recorder.run.results or fault or header.required or self._out):
            return  # The tests used the cases, but made no check.
        baseline = find_baseline(header.baseline, header.environment.platform)
        recorder.copy_baseline(baseline.path if baseline else None)
        # pytest's exit code is about the selected tests, so a partial run is marked as incomplete only afterwards.
        run = recorder.finish(complete=not (fault or header.stopped_at_failures), why_not=fault or self._why_partial)
        code = Judgement(run, baseline).outcome.exit_code
        # With --sdpa-gate, a guard must not make a check worse. No single test sees both results, so it is judged here.
        if (code == 2 and not header.stopped_at_failures) or (code == 1 and (header.gate or header.fail_on)):
            session.exitstatus = code
        elif not self._reporting:
            return
        if self._out and self._why_partial and not header.stopped_at_failures:
            run = recorder.finish(complete=False, why_not=fault or self._why_partial)
        self._report = RunReport(Judgement(run, baseline))
        if self._out:
            write_reports([self._report], self._out)

    def _header(self, recorder: RunRecorder) -> RunHeader:
        """Names the suite that the tests ran, if they ran just one. Requires each callable to have executed a check."""
        header, origins = next(iter(self._received.headers), recorder.run.header), self._received.origins
        if self._received.skips_a_case or any(each.suite != header.suite for each in self._received.headers):
            header.suite = None
        executed = {origins.get(result.backend) for result in recorder.run.results if result.status in EXECUTED}
        header.required += sorted(name for name, origin in origins.items() if origin not in executed)
        header.backends = [name for name in header.backends if name in {each.backend for each in recorder.run.results}]
        if not (header.suite or self._options.get("case")):  # The tests have brought other cases than those planned.
            header.idle_guards = []
        header.ships_with = self._received.ships_with
        patches = sorted({patch for each in header.ships_with.values() for patch in each if patch} - {*header.patches})
        header.patches = [*header.patches, *patches]
        return header

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._report:
            text = io.StringIO()
            print_summary(Briefing([self._report]).whole_report(), plain_console(text))
            terminalreporter.section("sdpa-harness")
            terminalreporter.write(text.getvalue())
