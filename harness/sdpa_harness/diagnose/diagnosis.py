"""Diagnoses one failure: its smallest case, its trigger, the guards that mend it, and a reproduction."""

import itertools
import math
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from sdpa_cases import Case, captured, suite
from sdpa_cases.kinds import ModelProblem
from sdpa_cases.packed import PackedProblem
from sdpa_harness.backends import registry
from sdpa_harness.checks.check import Check, Target
from sdpa_harness.diagnose import captured_values, explain, shrink
from sdpa_harness.diagnose.lab import Lab
from sdpa_harness.diagnose.repro import Reproduction, write_reproduction
from sdpa_harness.diagnose.trigger import Trigger, find_trigger
from sdpa_harness.report.causes import failure_label
from sdpa_harness.results.failures import WRONG_NUMBERS, failure_of, main_finding
from sdpa_harness.results.files import blaming
from sdpa_harness.results.records import FAILURES, Result, avoids_a_kernel
from sdpa_harness.runner.session import Session
from sdpa_harness.runner.worker import Worker

DEFAULT_SECONDS = 300.0
CAPTURE = "capture.jsonl"


@dataclass
class Diagnosis:
    check: Check
    original: Result
    rate: tuple[int, int]  # These are the numbers of failures and of attempts.
    smallest: Result | None = None  # It is None if the failure did not come back.
    trigger: Trigger | None = None
    explanation: str | None = None
    mending_guards: list[str] = field(default_factory=list)
    other_backends: dict[str, str] = field(default_factory=dict)  # This says how each does on the case.
    reproduction: Reproduction | None = None
    out_of_time: bool = False


def diagnose(
    session: Session, worker: Worker, check: Check, folder: Path, seconds: float = DEFAULT_SECONDS
) -> Diagnosis:
    """Returns the diagnosis of a failing check, and writes its reproduction into the folder."""
    with blaming(folder):
        folder.mkdir(parents=True, exist_ok=True)
    in_use = set(captured.opened)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            return _diagnose(Lab(session, worker, check, seconds), folder, Path(scratch))
        finally:
            for path in captured.opened.keys() - in_use:
                del captured.opened[path]


def _diagnose(lab: Lab, folder: Path, scratch: Path) -> Diagnosis:
    original = lab.reproduce()
    diagnosis = Diagnosis(lab.check, original, lab.rate)
    if original.status not in FAILURES:
        return diagnosis
    if isinstance(lab.check.case.problem, ModelProblem):
        if (call := _wrong_call_of_model(lab, scratch)) is None:
            return diagnosis
        inner = _diagnose(lab.on(call), folder, scratch)
        return replace(inner, check=lab.check, original=original)
    base, least = _shrunk(lab, scratch)
    if not (lab.afresh or lab.is_flaky or all(_fails_afresh(lab, case) for case in (base, least))):
        lab.start_over_afresh()
        base, least = _shrunk(lab, scratch)
    if lab.out_of_time:  # Shrinking may have stopped at ordinary sizes, which can be larger.
        least = min(least, lab.check.case, key=lambda case: math.prod(case.problem.score_shape))
    diagnosis.trigger, diagnosis.smallest = None if lab.out_of_time else find_trigger(lab, base), lab.results[least]
    diagnosis.out_of_time = lab.out_of_time
    everything = ("batch", 0, least.problem.batch, (folder / CAPTURE).resolve())
    if least.problem.is_captured and (kept := lab.perform(captured_values.cut, least, *everything)):
        captured.open_capture(folder / CAPTURE)
        diagnosis.smallest = lab.run(replace(lab.check, case=kept))
    finding, problem = main_finding(lab.results[base]), base.problem
    if (
        finding.kind in WRONG_NUMBERS
        and finding.tensor == "out"
        and not (problem.huge or problem.is_empty or not problem.head_dim or problem.dropout or problem.is_replay)
    ):
        diagnosis.explanation = lab.perform(explain.explanation, base)
    diagnosis.mending_guards = [] if lab.is_flaky else _mending_guards(lab, base)
    diagnosis.other_backends = _other_backends(lab, least)
    diagnosis.reproduction = write_reproduction(lab, [least, base, lab.check.case], folder)
    return diagnosis


def _fails_afresh(lab: Lab, case: Case) -> bool:
    return lab.is_alike(lab.run(replace(lab.check, case=case), afresh=True))


def _shrunk(lab: Lab, scratch: Path) -> tuple[Case, Case]:
    base = shrink.simplified(lab, lab.check.case)
    return base, shrink.smallest(lab, _cut_down(lab, base, scratch) if base.problem.is_captured else base)


def _cut_down(lab: Lab, case: Case, scratch: Path) -> Case:
    """Returns a case with its captured tensors cut down by bisection, since generated values do not fail."""
    paths = (scratch / f"{number}.jsonl" for number in itertools.count(len(list(scratch.iterdir()))))
    for axis in ("batch", "heads", "q_len", "kv_len"):
        step = case.axis(axis) // 2
        while step and not lab.out_of_time:
            size = case.axis(axis)
            for start, stop in ((0, size - step), (step, size)):
                part = lab.perform(captured_values.cut, case, axis, start, stop, path := next(paths))
                if part and captured.open_capture(path) and lab.fails(part):
                    case, step = part, min(step, (stop - start) // 2)
                    break
            else:
                step //= 2
    return case


def _wrong_call_of_model(lab: Lab, scratch: Path) -> Case | None:
    lab.perform(captured_values.capture_model, lab.check.case, path := scratch / "model.jsonl")
    return next((case for case in suite(path) if lab.run(replace(lab.check, case=case)).status in FAILURES), None)


def _mending_guards(lab: Lab, base: Case) -> list[str]:
    """Returns the guards under which the simplified case passes, and the original one loses this fault."""
    if lab.check.guard:
        return []

    def under(guard: str, case: Case) -> Result:
        return lab.run(Check(case, lab.check.backend, Target(guard)))

    survey = lab.worker.survey([lab.check.backend], guards=None, cases=[base])
    can_avoid = survey.backends[lab.check.backend.name].chooses_a_kernel
    tried = (guard for guard, ids in survey.guarded_cases.items() if ids and (can_avoid or not avoids_a_kernel(guard)))
    return [
        guard
        for guard in tried
        if under(guard, base).status == "pass" and not lab.is_alike(under(guard, lab.check.case))
    ]


def _other_backends(lab: Lab, least: Case) -> dict[str, str]:
    """Says how each backend does that takes such a case, and is torch's own or shares a suite with this one."""
    own, is_packed = registry.BUILT_IN.get(lab.check.backend.name), isinstance(least.problem, PackedProblem)
    suites = {"decode"} if is_packed else set(own.suites if own else ())
    alike = (each for each in registry.BUILT_IN.values() if each.runs_by_default or suites & set(each.suites))
    statuses, names = {}, [each.name for each in alike if each.is_packed == is_packed]
    unavailable = lab.worker.survey(list(map(Target, names))).unavailable
    for name in names:
        if name not in (*unavailable, lab.check.backend.name):
            results = (lab.run(Check(case, Target(name))) for case in (least, lab.check.case))
            taken = next((each for each in results if each.status != "unsupported"), None)
            statuses[name] = _beside(taken, lab.results[least]) if taken else "declines"
    return statuses


def _beside(other: Result, own: Result) -> str:
    theirs, ours = failure_of(other), failure_of(own)
    if theirs is None:
        return "right" if other.status == "pass" else "out of memory"
    if ours and theirs.symptom == ours.symptom:
        return "the same fault" if other.is_lesser else "wrong too"
    return "right" if other.is_lesser else f"another fault ({failure_label(other)})"
