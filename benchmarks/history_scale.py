"""Measures `history` and `load` on a made-up month: `python benchmarks/history_scale.py RUN`.

RUN is a real run, such as one of `smoke`. Its results are dealt out over the cases of `nightly`, and each night varies
them. The data takes about 6 GB in a temporary folder. Each measurement has a process of its own.
"""

import argparse
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone
from pathlib import Path

from msgspec.structs import replace

from sdpa_cases import Case, suite
from sdpa_harness.results.files import json_line, write_atomically
from sdpa_harness.results.records import Finding, Result, Run
from sdpa_harness.results.runs import RESULTS_FILE, read_run

FIRST_NIGHT = datetime(2026, 1, 1, 2, tzinfo=timezone.utc)
PLATFORMS = ("cuda-sm90", "rocm-gfx942", "rocm-gfx942-ck")
BROKEN, DRIFTING, FLAKY = 400, 200, 20  # Each leg has this many such checks.


def nightly_results(real: Run, count: int) -> list[Result]:
    by_case = [list(group) for _, group in itertools.groupby(real.results, lambda result: result.case)]
    dealt = zip(case_ids(), itertools.cycle(by_case))
    return list(itertools.islice((replace(result, case=case) for case, group in dealt for result in group), count))


def case_ids() -> Iterator[str]:
    """Yields the cases of `nightly` again and again, with other seeds, since a GPU has more checks for each."""
    cases = suite("nightly")
    for turn in itertools.count():
        yield from (Case.of(**{**case.axes(), "seed": case.problem.seed + turn * 10**6}).id for case in cases)


def varied(results: list[Result], night: int, nights: int) -> dict[int, Result]:
    """Returns the results that differ on this night: a regression from mid-month on, a drift, and a race."""
    passing = [row for row, result in enumerate(results) if result.status == "pass" and result.guard is None]
    rows = random.Random(0).sample(passing, BROKEN + DRIFTING + FLAKY)
    changes = {row: replace(results[row], ratio=0.1 + 0.8 * night / nights) for row in rows[:DRIFTING]}
    wrong = Finding("mismatch", "out is wrong", "out")
    for row in rows[DRIFTING:-FLAKY] if night >= nights // 2 else ():
        changes[row] = replace(results[row], status="fail", findings=[wrong])
    for row in random.Random(night).sample(rows[-FLAKY:], FLAKY // 4):
        changes[row] = replace(results[row], status="timeout", findings=[Finding("timeout", "no answer in 60 s")])
    return changes


def write_night(folder: Path, real: Run, results: list[Result], lines: list[bytes], night: int, nights: int) -> None:
    changed = list(lines)
    for row, result in varied(results, night, nights).items():
        changed[row] = json_line(result)
    body, started = b"".join(changed), FIRST_NIGHT + timedelta(days=night)
    for platform, torch in itertools.product(PLATFORMS, ("2.13.0", f"2.14.0.dev{started:%Y%m%d}")):
        environment = replace(real.header.environment, platform=platform, torch=torch)
        header = replace(real.header, environment=environment, label=None, started=started, checks=len(lines))
        write_atomically(folder / f"{night}/{platform}-{torch}" / RESULTS_FILE, [json_line(header), body])


def measure(title: str, *words: str) -> None:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{title} failed")
    wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    print(f"{title}: {wall:.0f} s, {cpu:.0f} s of CPU, {usage.ru_maxrss * 1024 / 1e9:.2f} GB at most", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--nights", type=int, default=30)
    parser.add_argument("--results", type=int, default=83_334, help="in each of a night's six runs")
    options = parser.parse_args()
    real = read_run(options.run)
    results = nightly_results(real, options.results)
    lines = list(map(json_line, results))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "nights")
        history = ("-m", "sdpa_harness", "history", str(folder), "--out", scratch)
        for night in range(options.nights):
            write_night(folder, real, results, lines, night, options.nights)
        print(f"{options.nights * 2 * len(PLATFORMS) * len(results):,} results", flush=True)
        measure("history, the first time", *history)
        for kind in ("jsonl", "parquet"):
            print(f"{sum(path.stat().st_size for path in folder.rglob(f'*.{kind}')) / 1e9:.2f} GB of {kind}")
        measure("load", "-c", "import sys, sdpa_harness; sdpa_harness.load(sys.argv[1])", str(folder))
        write_night(folder, real, results, lines, options.nights, options.nights)
        measure("history, with one more night", *history)


if __name__ == "__main__":
    main()
