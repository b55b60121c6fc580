"""Shrinks each planted fault, and compares the trigger that is found with the one that was planted."""

import fnmatch
import re
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from sdpa_harness.checks.check import Check, Target
from sdpa_harness.diagnose.diagnosis import Diagnosis, diagnose
from sdpa_harness.report.sections import Section
from sdpa_harness.report.summary import Summary
from sdpa_harness.results.judge import Outcome
from sdpa_harness.results.records import Result, case_of
from sdpa_harness.runner.session import Session
from sdpa_harness.runner.worker import Worker
from sdpa_harness.selftest.planted import FAULTS, backend_name
from sdpa_harness.workers.pool import spread

LEAST_SHARE = 0.9
TRIGGERS = msgspec.toml.decode(Path(__file__).with_name("triggers.toml").read_bytes(), type=dict[str, list[str]])
# No fault shows without room, or without values that bring it out. Such conditions are true, and were not planted.
_TO_BE_SEEN = re.compile(r"values .*|(batch|heads|KV heads|Lq|Lk|D|Dv) > [12]")


def differences(fault: str, named: list[str]) -> list[str]:
    def fits(text: str, planted: str) -> bool:
        return any(fnmatch.fnmatchcase(text, wording) for wording in planted.split("|"))

    missed = [each for each in TRIGGERS[fault] if not any(fits(text, each) for text in named)]
    added = [
        text for text in named if not (_TO_BE_SEEN.fullmatch(text) or any(fits(text, each) for each in TRIGGERS[fault]))
    ]
    return [*(f"lacks {each}" for each in missed), *(f"adds {each}" for each in added)]


def shrink_faults(session: Session, catches: Mapping[str, Result], context: str) -> Summary:
    def shrink_one(worker: Worker, fault: str) -> Iterator[tuple[str, Diagnosis, float]]:
        start, check = time.monotonic(), Check(case_of(catches[fault].case), Target(backend_name(fault)))
        with tempfile.TemporaryDirectory() as folder:
            yield fault, diagnose(session, worker, check, Path(folder)), time.monotonic() - start

    rows, seconds, lengths, matches = [], [], [], 0
    for fault, diagnosis, took in sorted(
        spread(iter(catches), session.workers(), shrink_one), key=lambda each: each[0]
    ):
        named, script = diagnosis.trigger.needs if diagnosis.trigger else [], diagnosis.reproduction
        wrong = differences(fault, named)
        matches += bool(diagnosis.trigger) and not wrong
        seconds.append(took)
        lengths += [len(script.source.splitlines())] if script else []
        rows.append([fault, f"{took:.0f}", str(lengths[-1]) if script else "none", "; ".join(named), "; ".join(wrong)])
    verdict = (
        f"{len(lengths)} of {len(FAULTS)} faults have a verified reproduction,"
        f" of at most {max(lengths, default=0)} lines;"
        f" {matches} triggers match; the median is {statistics.median(seconds):.0f} s"
    )
    good = len(lengths) == len(FAULTS) and matches >= LEAST_SHARE * len(FAULTS)
    section = Section(
        "Planted faults, shrunk", ["fault", "seconds", "lines", "needs", "against the planted trigger"], rows
    )
    return Summary(Outcome(0 if good else 1, verdict), [context], [section])
