"""Tests `shrink`: for each planted fault (a deliberate bug), it must find the conditions that triggers.toml lists."""

import fnmatch
import re
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from sdpa_harness.checks.check import Check
from sdpa_harness.diagnose.diagnosis import Diagnosis, diagnose
from sdpa_harness.report.sections import Section
from sdpa_harness.report.summary import Summary
from sdpa_harness.results.judge import Outcome
from sdpa_harness.results.records import Result, case_of
from sdpa_harness.runner.session import Session, map_over_workers
from sdpa_harness.runner.worker import Worker
from sdpa_harness.selftest.planted import FAULTS, TRIGGERS, backend_name
from sdpa_harness.targets import Target

MIN_SHARE_OF_MATCHES = 0.9
# Any fault needs a minimal size and suitable values to show. Such conditions are true, so they do not count as extra.
_INCIDENTAL = re.compile(r"values .*|(batch|heads|KV heads|Lq|Lk|D|Dv) > [12]")


def differences(fault: str, found: list[str]) -> list[str]:
    """Says which conditions of the planted trigger were not found, and which others were."""
    missing, extra = [], [text for text in found if not _INCIDENTAL.fullmatch(text)]
    for planted in TRIGGERS[fault]:
        matches = [text for wording in planted.split("|") for text in fnmatch.filter(found, wording)]
        extra = [text for text in extra if text not in matches]
        if not matches:
            missing.append(planted)
    return [f"lacks {each}" for each in missing] + [f"adds {each}" for each in extra]


def shrink_faults(session: Session, catches: Mapping[str, Result], context: str) -> Summary:
    """Diagnoses each fault from the result that caught it, and counts the reproductions and the right triggers."""

    def shrink_one(worker: Worker, fault: str) -> Iterator[tuple[str, Diagnosis, float]]:
        start, check = time.monotonic(), Check(case_of(catches[fault].case), Target(backend_name(fault)))
        with tempfile.TemporaryDirectory() as folder:
            yield fault, diagnose(session, worker, check, Path(folder)), time.monotonic() - start

    rows, seconds, scripts, matches = [], [], 0, 0
    for fault, diagnosis, took in sorted(map_over_workers(iter(catches), session.workers(), shrink_one)):
        found = diagnosis.trigger.needs if diagnosis.trigger else []
        wrong = differences(fault, found)
        matches += diagnosis.trigger is not None and not wrong
        scripts += diagnosis.reproduction is not None
        seconds.append(took)
        has_script = "yes" if diagnosis.reproduction else "no"
        rows.append([fault, has_script, f"{took:.0f}", "; ".join(found), "; ".join(wrong)])
    verdict = f"{scripts} of {len(FAULTS)} faults have a verified reproduction; {matches} triggers match"
    verdict += f"; the median is {statistics.median(seconds):.0f} s"
    good = scripts == len(FAULTS) and matches >= MIN_SHARE_OF_MATCHES * len(FAULTS)
    columns = ["fault", "script", "seconds", "needs", "against the planted trigger"]
    return Summary(Outcome(0 if good else 1, verdict), [context], [Section("Planted faults, shrunk", columns, rows)])
