"""Measures the speed in docs/contributing.md: `python benchmarks/speed.py [PART...]`, on an idle machine."""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from msgspec.structs import replace
from rich.console import Console
from rich.table import Table

from sdpa_cases import Case, suite
from sdpa_harness.checks.check import Check
from sdpa_harness.results.records import CheckKey, Environment, Finding, Result, RunHeader
from sdpa_harness.results.runs import RunRecorder, read_run
from sdpa_harness.runner.worker import Worker
from sdpa_harness.targets import Target

HERE = Path(__file__).parent.resolve()
HARNESS = [sys.executable, "-m", "sdpa_harness"]
RUN = [*HARNESS, "run", "--device", "cpu", "--baseline", "none"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
# The floor gets the settings that the harness gives its workers.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}


def timed(command, environ=None, until=None, exit_codes=(0,), memory=False):
    """Returns the wall seconds, and with `memory` the process tree's peak in GB. `until` may end it early.

    Both looking for that and reading the memory take some of the cores from the command.
    """
    with tempfile.TemporaryFile("w+") as log:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), env=os.environ | (environ or {}), stdout=log, stderr=log)
        for tick in itertools.count():
            if (process.poll() if until or memory else process.wait()) is not None:
                break
            if until and until():
                seconds = time.perf_counter() - start
                process.terminate()
                process.wait()
                return seconds, peak
            if memory and tick % 20 == 19:
                with contextlib.suppress(psutil.Error):
                    tree = [process, *process.children(recursive=True)]
                    peak = max(peak, sum(each.memory_full_info().pss for each in tree) / 2**30)
            time.sleep(0.05 if memory else 0.005)
        if process.returncode not in exit_codes:
            log.seek(0)
            raise SystemExit(f"{command} exited with {process.returncode}:\n{log.read()[-3000:]}")
        return time.perf_counter() - start, peak


def on_both_halves(*words):
    command, environ = [sys.executable, HERE / "floor.py", *words], os.environ | ONE_THREAD
    halves = [subprocess.Popen([*command, str(half)], env=environ, stdout=subprocess.PIPE) for half in (0, 1)]
    printed = [half.communicate()[0] for half in halves]
    if any(half.returncode for half in halves):
        raise SystemExit("the floor could not be measured")
    return printed


def side_by_side(options):
    """The run and its floor alternate, since a shared machine's speed drifts by the minute."""
    runs, floors = [], []
    for _ in range(options.rounds):
        runs.append(timed([*RUN, "--suite", "pr", "--shard", options.shard, "--jobs", 2, "--out", "pr"])[0])
        if not floors:
            on_both_halves("count", "pr")
        floors.append(statistics.mean(sum(json.loads(half).values()) for half in on_both_halves("time")))
    checks = len(read_run(Path("pr")).results)
    yield f"pr, shard {options.shard}: {checks:,} checks", ", ".join(f"{each:.0f} s" for each in runs)
    yield "its floor", ", ".join(f"{each:.0f} s" for each in floors)
    yield "pr against its floor", f"{sum(runs) / sum(floors):.2f} times"


def jobs(options):
    command = [*RUN, "--suite", "pr", "--shard", options.shard]
    one_core = ["taskset", "-c", min(os.sched_getaffinity(0))]
    (one, _), (two, _) = timed([*one_core, *command, "--jobs", 1]), timed([*command, "--jobs", 2])
    yield (
        f"--jobs 2 against one single-threaded job, shard {options.shard}",
        f"{one / two:.2f} times ({one:.0f} s, {two:.0f} s)",
    )


def first_result(number):
    file = Path(f"first{number}/results.jsonl")
    return timed([*RUN, "--out", file.parent], until=lambda: file.exists() and file.read_bytes().count(b"\n") > 1)[0]


def start_up(options):
    for words in (["--help"], ["list", "suites"]):
        yield " ".join(words), f"{statistics.median(timed([*HARNESS, *words])[0] for _ in range(7)):.2f} s"
    rounds = [(timed([sys.executable, "-c", "import torch"])[0], first_result(number)) for number in range(9)]
    importing, first = map(statistics.median, zip(*rounds, strict=True))
    yield "first result of the default run", f"{first:.1f} s: {first / importing:.2f} times `import torch`"
    Path("test_unrelated.py").write_text("def test_sum():\n    assert 1 + 1 == 2\n")
    command, alone = [*PYTEST, "test_unrelated.py"], {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    rounds = [
        [timed(command + more, alone)[0] for more in ([], ["-p", "sdpa_harness.pytest_plugin"])] for _ in range(21)
    ]
    yield "the plugin's cost to an unrelated run", f"{1000 * statistics.median(on - off for off, on in rounds):.0f} ms"


def recovery(options):
    Path("crashing.py").write_text("import os\ndef attention(*tensors):\n    os.abort()\n")
    crash, plain = (Check(Case.of(), Target(name)) for name in ("crashing:attention", "cpu"))
    with contextlib.closing(Worker("cpu", threads=1, timeout=60)) as worker:
        worker.run(plain)
        seconds = []
        for _ in range(5):
            start = time.perf_counter()
            statuses = [worker.run(check).status for check in (crash, plain)]
            seconds.append(time.perf_counter() - start)
            assert statuses == ["crash", "pass"]
    yield "a crash, and the next check", f"{statistics.median(seconds):.2f} s"


def long_case(options):
    case = Case.of(dtype="bf16", batch=1, heads=1, q_len=16384, head_dim=64, causal=True, grads="qkv")
    seconds, peak = timed(
        [*RUN, "--case", case.id, "--backend", "cpu", "--guard", "none", "--timeout", 600], memory=True
    )
    yield case.id, f"{peak:.2f} GB, {seconds:.0f} s"


def scaling(options):
    figures = []
    for count in (1000, 10_000):
        Path("seeds.toml").write_text(f'grads = "qkv"\nq_len = 40\nseed = {list(range(count))}\n')
        figures.append(timed([*RUN, "--suite", "seeds.toml", "--guard", "none", "--out", "seeds"], memory=True))
    (few, little), (many, much) = figures
    yield "30,000 checks against 3,000", f"{many / few:.1f} times the time; {much:.2f} GB against {little:.2f} GB"


def million(options):
    """Made-up results on nightly's cases with 13 seeds each: 3 backends, 2 guards, and 1 case in 50 failing.

    In the later run, a thousand more checks fail.
    """
    cases = [Case.of(**case.axes() | {"seed": seed}).id for case in suite("nightly") for seed in range(1000, 1013)]
    keys = (
        CheckKey(case, backend, guard)
        for case in dict.fromkeys(cases)
        for backend in ("math", "cpu", "default")
        for guard in (None, "contiguous-qkv", "align-mask")
    )
    wrong = {"status": "fail", "findings": [Finding("mismatch", "out[0, 0, 0, 0] is 1, expected 0", "out")]}
    results = [
        Result(**key._asdict(), kernel="cpu", ratio=0.3, **(wrong if at // 9 % 50 == 0 else {"status": "pass"}))
        for at, key in enumerate(itertools.islice(keys, 10**6))
    ]
    environment = Environment(platform="cpu-made-up", device="cpu", torch="2.13.0")
    header = RunHeader(harness="0", environment=environment, suite="nightly")
    for half, part in enumerate((results[:499_995], results[499_995:]), 1):
        RunRecorder(replace(header, shard=f"{half}/2"), Path(f"shard{half}"), part).finish(complete=True)
    results[::997] = [replace(result, **wrong) for result in results[::997]]
    RunRecorder(header, Path("later"), results).finish(complete=True)
    del results, part
    commands = {
        "merge": ["merge", "shard1", "shard2", "--out", "whole"],
        "compare": ["compare", "whole", "later"],
        "Markdown": ["report", "whole", "--baseline", "none", "--out", "report", "--format", "markdown"],
    }
    for name, words in commands.items():
        seconds, peak = timed([*HARNESS, *words], exit_codes=(0, 1), memory=True)
        yield f"{name} on a million results", f"{seconds:.0f} s, {peak:.2f} GB"


PARTS = {part.__name__: part for part in (side_by_side, jobs, start_up, recovery, long_case, scaling, million)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--shard", default="1/1", help="the share of pr for side_by_side and jobs")
    parser.add_argument("--rounds", type=int, default=3, help="how often side_by_side times the run and its floor")
    arguments, table = parser.parse_args(), Table("what", "measured")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for part in [PARTS[name] for name in arguments.parts or PARTS]:
            for row in part(arguments):
                print(*row, sep=": ", file=sys.stderr)
                table.add_row(*row)
    Console(width=160).print(table)
