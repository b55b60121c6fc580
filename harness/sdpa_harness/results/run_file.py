"""A run's folder: results.jsonl, with a header line and then a line for each check."""

from pathlib import Path

from sdpa_harness.results.files import blaming, json_line, read_jsonl, write_atomically
from sdpa_harness.results.records import Result, Run, RunHeader

RESULTS_FILE = "results.jsonl"
REPORT_FILE = "report.md"


def read_run(path: Path) -> Run:
    """From a run's folder or its results file."""
    return Run(*read_jsonl(path / RESULTS_FILE if path.is_dir() else path, "run", RunHeader, Result))


class RunRecorder:
    """Collects a run. With a folder, each result is on disk as soon as it arrives."""

    def __init__(self, header: RunHeader, folder: Path | None) -> None:
        self.run = Run(header, [])
        self._folder = folder
        self._write()
        if folder:
            (folder / REPORT_FILE).unlink(missing_ok=True)  # it speaks of the run that this one replaces

    def add(self, result: Result) -> None:
        self.run.results.append(result)
        if self._folder:
            with blaming(self._folder), (self._folder / RESULTS_FILE).open("ab") as file:
                file.write(json_line(result))

    def finish(self, *, complete: bool) -> Run:
        self.run.header.complete = complete
        self.run.results.sort(key=lambda result: result.key.order())
        self._write()
        return self.run

    def _write(self) -> None:
        if self._folder:
            write_atomically(self._folder / RESULTS_FILE, map(json_line, [self.run.header, *self.run.results]))
