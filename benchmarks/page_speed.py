"""Measures the HTML page with 100,000 results: `python benchmarks/page_speed.py`. It needs chromium and playwright.

The cases are those of `nightly`. The results are made up, and one in twenty fails with a picture of its own.
"""

import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from sdpa_cases import suite
from sdpa_harness.report.formats import write_reports
from sdpa_harness.report.summary import RunReport
from sdpa_harness.results.judge import Judgement
from sdpa_harness.results.records import Environment, Finding, Picture, Result, Run, RunHeader

RESULTS = 100_000
VIEWS = {
    "filter": "backend=cpu&dtype=bf16",
    "search": "search=BF16+causal",
    "exact lengths on both sides": "rows=q_len&columns=kv_len",
}
# This returns the milliseconds until the frame after the change has been drawn.
CHANGE_VIEW = """view => new Promise(done => {
    const start = performance.now();
    const drawn = () => requestAnimationFrame(() => setTimeout(() => done(performance.now() - start)));
    addEventListener("hashchange", drawn, {once: true});
    location.hash = "#checks?" + view;
})"""


def made_up(dice: random.Random, case: str, backend: str, guard: str | None) -> Result:
    if dice.random() > 1 / 20:
        return Result(case=case, backend=backend, guard=guard, status="pass", ratio=dice.random())
    ratio = 10 ** dice.uniform(0, 6)
    picture = Picture((4, 2), tuple((1, "".join(dice.choices(".+#", k=32))) for _ in range(32)))
    where = ["##", "###", "#" * 32, "#" * 32]
    message = f"out is {dice.random()}: {ratio} times its budget"
    finding = Finding("mismatch", message, "out", shape=(2, 3, 128, 64), where=where, picture=picture)
    return Result(case=case, backend=backend, guard=guard, status="fail", ratio=ratio, findings=[finding])


def review() -> RunReport:
    dice, cases = random.Random(0), suite("nightly")
    guards = [None, *(f"guard-{number}" for number in range(RESULTS // (3 * len(cases))))]
    keys = [(case.id, backend, guard) for guard in guards for case in cases for backend in ("cpu", "default", "math")]
    environment = Environment(platform="cpu-made-up", device="cpu", torch="2.13.0")
    header = RunHeader(harness="0", environment=environment, suite="nightly", complete=True)
    return RunReport(Judgement(Run(header, [made_up(dice, *key) for key in keys[:RESULTS]])))


def loaded(page: Page, file: Path) -> float:
    """Returns the milliseconds until the checks are listed."""
    page.goto(file.as_uri())
    page.wait_for_selector("#list summary")
    return page.evaluate("performance.now()")


def main() -> None:
    reviews = [review()]
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        start, file = time.process_time(), Path(folder, "report.html")
        write_reports(reviews, Path(folder), ["html"])
        print(f"write: {time.process_time() - start:.1f} s of CPU, {file.stat().st_size / 1e6:.1f} MB")
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        print(f"load: {statistics.median(loaded(page, file) for _ in range(5)) / 1000:.2f} s")
        for name, view in VIEWS.items():
            times = [[page.evaluate(CHANGE_VIEW, each) for each in ("", view)][1] for _ in range(5)]
            print(f"{name}: {statistics.median(times) / 1000:.2f} s")


if __name__ == "__main__":
    main()
