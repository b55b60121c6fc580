"""Starts and ends the recording of a process, and provides the `capture` block."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from sdpa_cases.captured import Line
from sdpa_harness.capturing import files
from sdpa_harness.capturing.counts import counting
from sdpa_harness.capturing.hooks import compiler, forced_backend, listening
from sdpa_harness.capturing.recorder import Recorder
from sdpa_harness.capturing.settings import Settings
from sdpa_harness.capturing.summary import Counts, by_layer
from sdpa_harness.errors import WrongCall


@contextlib.contextmanager
def capture(
    path: str | Path = files.DEFAULT_PATH,
    *,
    values: bool = False,
    check: bool = False,
    keep_going: bool = False,
    sample: int = 1,
    backend: str | None = None,
) -> Iterator[None]:
    """Record each distinct attention call that this process makes in the block, as a suite for `run --suite`.

    Args:
        path: the capture to write. An earlier capture there is replaced. The ranks of one job add to one capture.
        values: also store the tensors of each module's first such call, in a folder beside it.
        check: judge each call as it is made, and raise WrongCall at the first that is wrong.
        keep_going: raise WrongCall only at the end of the block, with a summary by layer.
        sample: take each new form of call, and then one in this many of each module's calls.
        backend: send SDPA calls to this backend, wherever it takes them.
    """
    settings = Settings(values, check, keep_going, sample, backend)
    if backend:
        forced_backend.backend_to_force(backend)
    with (
        files.writing(Path(path)) as draft,
        counting(draft.path) as counts,
        recording(draft.path, counts.folder, settings) as recorder,
    ):
        yield
    totals = Counts(counts.lines)
    if keep_going and totals.failed:
        layers = (
            "{}: {} of {} judged calls are wrong. {}".format(*row)
            for row in by_layer([*counts.lines, *recorder.wrong.values()])
        )
        raise WrongCall("\n".join([*layers, str(totals)]))
    if check:
        print(f"sdpa-harness: {totals}", file=sys.stderr)


@contextlib.contextmanager
def recording(path: Path, counts: Path, settings: Settings) -> Iterator[Recorder]:
    """Adds this process's calls to a capture that has been started. Several processes may do so at once."""
    recorder = Recorder(path, counts, settings)
    with listening(recorder):
        yield recorder
    if recorder.calls and not compiler.STAYS_COMPILED:
        files.append(path, Line(note="torch.compile was off, since listening to compiled code needs torch 2.8"))
