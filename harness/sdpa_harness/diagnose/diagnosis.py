"""Diagnoses one failure: finds its smallest case and its trigger (the conditions that it needs), tries the guards
(workarounds that wrap SDPA) and other backends on it, and writes a script that reproduces it.
"""

import contextlib
import copy
import itertools
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from sdpa_cases import Case, CaseError, captured, suite
from sdpa_harness.backends import loading
from sdpa_harness.checks.check import Check
from sdpa_harness.diagnose import captured_values, explain, shrink
from sdpa_harness.diagnose.repro import Reproduction, write_reproduction
from sdpa_harness.diagnose.shrink import Experiments
from sdpa_harness.diagnose.trigger import Trigger, find_trigger
from sdpa_harness.guard_specs import only_avoids_kernels
from sdpa_harness.origins import origin_of
from sdpa_harness.report.causes import failure_label
from sdpa_harness.report.grouping import group_results
from sdpa_harness.results.failures import WRONG_NUMBERS, failure_of, main_finding
from sdpa_harness.results.files import as_usage_error
from sdpa_harness.results.known_issues import mark_known
from sdpa_harness.results.records import FAILURES, Result, case_of
from sdpa_harness.runner.session import Session, mark_torchs_findings
from sdpa_harness.runner.worker import Worker
from sdpa_harness.targets import Target

DEFAULT_SECONDS = 300.0
CAPTURE = "capture.jsonl"


@dataclass
class Diagnosis:
    check: Check
    original: Result
    rate: tuple[int, int]  # These are the numbers of failures and of attempts.
    smallest: Result | None = None  # This is None if the failure could not be reproduced.
    trigger: Trigger | None = None
    explanation: str | None = None
    fixing_guards: list[str] = field(default_factory=list)
    other_backends: dict[str, str] = field(default_factory=dict)  # Each backend maps to its outcome, in words.
    reproduction: Reproduction | None = None
    out_of_time: bool = False


def one_of_each_group(results: Sequence[Result], patches: Sequence[str] = ()) -> list[Check]:
    """Returns one check for each group of failures, with new failures before known issues."""
    groups = group_results([result for result in results if result.status in FAILURES], results)
    examples = sorted((group.example for group in groups), key=lambda result: result.known is not None)
    guards = {each.guard: Target(each.guard, is_patch=each.guard in patches) for each in examples if each.guard}
    return [
        Check(case_of(each.reproducer or each.case), Target(each.backend), guards.get(each.guard or ""))
        for each in examples
    ]


def diagnose(
    session: Session, worker: Worker, check: Check, folder: Path, seconds: float = DEFAULT_SECONDS
) -> Diagnosis:
    """Returns the diagnosis of a failing check, and writes its reproduction into the folder."""
    with as_usage_error(folder):
        folder.mkdir(parents=True, exist_ok=True)
    in_use = set(captured.opened)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            return _diagnose(Experiments(session, worker, check, seconds), folder, Path(scratch))
        finally:
            for path in captured.opened.keys() - in_use:
                del captured.opened[path]


def _diagnose(experiments: Experiments, folder: Path, scratch: Path) -> Diagnosis:
    check, original = experiments.check, experiments.reproduce()
    diagnosis = Diagnosis(check, original, experiments.rate)
    if original.status not in FAILURES:
        return diagnosis
    if check.case.problem.is_model:  # A model is diagnosed by its first wrong call.
        calls = []
        with contextlib.suppress(CaseError):  # A patch may crash or raise before it makes a call.
            experiments.call_in_worker(captured_values.capture_model, check.case, scratch / "model.jsonl")
            calls = suite(scratch / "model.jsonl")
        for call in calls:
            on_call = experiments.for_case(call)
            if on_call.run(on_call.check).status in FAILURES:
                return replace(_diagnose(on_call, folder, scratch), check=check, original=original)
        return diagnosis

    if origin_of(check.backend.name).is_users_code and check.case.problem.is_dense:
        diagnosis.original = copy.deepcopy(original)  # The experiments compare with the unmarked one.
        mark_torchs_findings(experiments.worker, check, diagnosis.original)
        mark_known(diagnosis.original, experiments.session.plan.known_issues)
    simple, smallest = _shrink(experiments, scratch)
    if not (experiments.always_restart or experiments.is_flaky):
        # These cases may have failed only because of what earlier experiments left behind in the process.
        again = (experiments.run(replace(check, case=case), restart=True) for case in (simple, smallest))
        if not all(map(experiments.is_same_failure, again)):
            experiments.always_restart, experiments.results = True, {check.case: original}
            simple, smallest = _shrink(experiments, scratch)
    if experiments.out_of_time:  # An unfinished shrink may have left a case that is larger than the original.
        smallest = min(smallest, check.case, key=lambda case: math.prod(case.problem.score_shape))
    else:
        diagnosis.trigger = find_trigger(experiments, simple)
    diagnosis.smallest, diagnosis.out_of_time = experiments.results[smallest], experiments.out_of_time
    if smallest.problem.is_captured:  # Slicing out the whole batch copies the values into the folder.
        path = (folder / CAPTURE).resolve()
        if kept := experiments.call_in_worker(captured_values.cut, smallest, "batch", 0, smallest.problem.batch, path):
            captured.open_capture(folder / CAPTURE)
            diagnosis.smallest = experiments.run(replace(check, case=kept))

    finding, problem = main_finding(experiments.results[simple]), simple.problem
    is_unusual = problem.huge or problem.is_empty or not problem.head_dim or problem.dropout or problem.is_replay
    if finding.kind in WRONG_NUMBERS and finding.tensor == "out" and not is_unusual:
        diagnosis.explanation = experiments.call_in_worker(explain.explanation, simple)
    if not (experiments.is_flaky or check.guard):
        diagnosis.fixing_guards = _fixing_guards(experiments, simple)
    diagnosis.other_backends = _other_backends(experiments, smallest)
    diagnosis.reproduction = write_reproduction(experiments, [smallest, simple, check.case], folder)
    return diagnosis


def _shrink(experiments: Experiments, scratch: Path) -> tuple[Case, Case]:
    """Returns the failing case with the fewest options at moderate sizes, and the smallest failing case."""
    simple = shrink.simplified(experiments, experiments.check.case)
    start = _shrink_captured_tensors(experiments, simple, scratch) if simple.problem.is_captured else simple
    return simple, shrink.smallest(experiments, start)


def _shrink_captured_tensors(experiments: Experiments, case: Case, scratch: Path) -> Case:
    """Slices the captured tensors by bisection for as long as the case still fails, and returns the last such case."""
    paths = (scratch / f"{number}.jsonl" for number in itertools.count(len(list(scratch.iterdir()))))
    for axis in ("batch", "heads", "q_len", "kv_len"):
        step = case.axis(axis) // 2
        while step and not experiments.out_of_time:
            size = case.axis(axis)
            for start, stop in ((0, size - step), (step, size)):
                path = next(paths)
                part = experiments.call_in_worker(captured_values.cut, case, axis, start, stop, path)
                if part and captured.open_capture(path) and experiments.fails(part):
                    case, step = part, min(step, (stop - start) // 2)
                    break
            else:
                step //= 2
    return case


def _fixing_guards(experiments: Experiments, simple: Case) -> list[str]:
    """Returns the guards under which the simplified case passes, and the original one no longer fails this way."""
    original, backend, fixing = experiments.check.case, experiments.check.backend, []
    probe = experiments.worker.probe([backend], guards=None, cases=[simple])
    for guard, altered_cases in probe.guarded_cases.items():
        if altered_cases and (probe.backends[backend.name].chooses_a_kernel or not only_avoids_kernels(guard)):
            passes = experiments.run(Check(simple, backend, Target(guard))).status == "pass"
            if passes and not experiments.is_same_failure(experiments.run(Check(original, backend, Target(guard)))):
                fixing.append(guard)
    return fixing


def _other_backends(experiments: Experiments, smallest: Case) -> dict[str, str]:
    """Returns the outcome on the other backends for such a case: torch's, and those that share a suite with ours."""
    own, is_packed = loading.BUILT_IN.get(experiments.check.backend.name), smallest.problem.is_packed
    suites = {"decode"} if is_packed else set(own.suites if own else ())
    related = (each for each in loading.BUILT_IN.values() if each.runs_by_default or suites & set(each.suites))
    outcomes, names = {}, [each.name for each in related if each.is_packed == is_packed]
    unavailable = experiments.worker.probe(list(map(Target, names))).unavailable
    for name in names:
        if name not in (*unavailable, experiments.check.backend.name):
            result = experiments.run(Check(smallest, Target(name)))
            if result.status == "unsupported":
                result = experiments.run(Check(experiments.check.case, Target(name)))
            outcomes[name] = _describe_outcome(result, experiments.results[smallest])
    return outcomes


def _describe_outcome(other: Result, own: Result) -> str:
    theirs, ours = failure_of(other), failure_of(own)
    if theirs is None:
        return {"pass": "right", "unsupported": "declines"}.get(other.status, "out of memory")
    if ours and theirs.symptom == ours.symptom:
        return "the same fault" if other.is_less_severe else "wrong too"
    return "right" if other.is_less_severe else f"another fault ({failure_label(other)})"
