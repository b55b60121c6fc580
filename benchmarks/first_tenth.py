"""Measures what the first tenth of `pr` is worth in the order of `--minutes`: its pairs, and the faults it catches.

Usage: python benchmarks/first_tenth.py
"""

import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from subprocess import DEVNULL, run

from sdpa_harness.checks.check import Check
from sdpa_harness.report.coverage import coverage_of_run
from sdpa_harness.results.records import FAILURES
from sdpa_harness.results.runs import read_run
from sdpa_harness.runner.request import Request
from sdpa_harness.runner.session import Session
from sdpa_harness.selftest.planted import DENSE_FAULTS, backend_name
from sdpa_harness.targets import Target


def timed_run(folder, *options):
    start = time.perf_counter()
    command = [sys.executable, "-m", "sdpa_harness", "run", "--suite", "pr", "--baseline", "none", "--out", folder]
    run([*command, *options], stdout=DEVNULL, stderr=DEVNULL, check=True)
    return time.perf_counter() - start, read_run(Path(folder))


def pairs(coverage):
    space = coverage.space
    return space.count(space.uncovered([], 2)) - space.count(space.uncovered(coverage.executed, 2))


def missed_faults(part):
    """Gives each planted fault the cases that the part reached, in their order, until one catches it."""
    reached = {result.case for result in part.results}
    with closing(Session(Request(suite="pr", baseline="none", minutes=1))) as session:
        cases = list(dict.fromkeys(check.case for check in session.plan.checks if check.case.id in reached))
        worker = session.workers()[0]
        return [
            fault
            for fault in DENSE_FAULTS
            if not any(worker.run(Check(case, Target(backend_name(fault)))).status in FAILURES for case in cases)
        ]


def report(name, limit, whole, folder):
    taken, part = timed_run(folder, "--minutes", f"{limit / 60:.3f}")
    print(f"{name} is {limit:.0f} s. With that limit a run took {taken:.0f} s, and reached {part.header.reach}.")
    for some, all_ in zip(coverage_of_run(part), coverage_of_run(whole), strict=True):
        print(f"{some.backend}: {pairs(some):,} of {pairs(all_):,} pairs, or {pairs(some) / pairs(all_):.1%}")
    missed = missed_faults(part)
    print(f"{len(DENSE_FAULTS) - len(missed)} of {len(DENSE_FAULTS)} dense faults were caught. Missed: {missed}")


def start_up():
    """Returns the seconds before the first check of a run with a time limit can start."""
    start = time.perf_counter()
    with closing(Session(Request(suite="pr", baseline="none", minutes=1))) as session:
        session.workers()[0].run(session.plan.checks[0])
        return time.perf_counter() - start


if __name__ == "__main__":
    before = start_up()
    with tempfile.TemporaryDirectory() as scratch:
        seconds, whole = timed_run(f"{scratch}/whole")
        print(f"pr took {seconds:.0f} s, and starting takes {before:.1f} s.")
        report("A tenth of the whole time", seconds / 10, whole, f"{scratch}/first")
        report("Starting and a tenth of the rest", before + (seconds - before) / 10, whole, f"{scratch}/second")
