"""Starts and ends the recording of a process's attention calls, and provides the `capture` block.

The `capture` command imports this module too, and need not wait for torch, so the hooks are imported on first use.
"""

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sdpa_cases.captured import Line
from sdpa_harness.capturing import files
from sdpa_harness.capturing.signals import suppressing_ours
from sdpa_harness.errors import UsageError, WrongCall
from sdpa_harness.results.captures import OUT_OF_REACH, Totals, judge_capture, why_untested, wrong_layers
from sdpa_harness.results.judge import Outcome

# Each of these modules in `hooks` watches one way to a kernel.
_WAYS = {
    "compiler": "compiled code",
    "sdpa": "scaled_dot_product_attention",
    "fused": "direct calls of torch's kernels",
    "multi_head": "nn.MultiheadAttention",
    "flex": "flex_attention",
    "registries": "the registries of transformers and diffusers",
}
_installed, _installed_ways, _lock = contextlib.ExitStack(), set[str](), threading.Lock()


class CaptureResult(Totals):
    """What the `capture` command would report for a block: its counts, verdict and exit code, and where its file is."""

    def __init__(self, path: Path) -> None:
        super().__init__([])
        self.path, self.exit_code, self.verdict = path, 2, "the block has not ended"

    def fill(self, lines: list[Line], path: Path, outcome: Outcome) -> None:
        super().__init__(lines)
        self.path, self.exit_code, self.verdict = path, outcome.exit_code, outcome.verdict


@contextlib.contextmanager
def capture(
    path: str | Path = files.DEFAULT_PATH,
    *,
    values: bool = False,
    check: bool = False,
    keep_going: bool = False,
    sample: int = 1,
    backend: str | None = None,
) -> Iterator[CaptureResult]:
    """Record each distinct attention call that this process makes in the block, as a suite for `run --suite`.

    It yields a result, which is filled in when the block ends. With `check` or `backend` the block is a test, and
    raises AssertionError at its end if no call was judged, or if the backend took none.

    Args:
        path: the capture to write. It replaces an earlier one if the block ends well. A job's ranks add to one.
        values: also store the tensors of each module's first such call, in a folder beside it.
        check: judge each call as it is made, and raise WrongCall at the first that is wrong.
        keep_going: raise WrongCall only at the end of the block, with a summary by layer.
        sample: record the first call of each shape and layout, and then one in this many of each module's calls.
        backend: send SDPA calls to this backend, wherever it supports them.
    """
    options = validated_options(values, check, keep_going, sample, backend)
    result, pid, draft = CaptureResult(Path(path)), os.getpid(), None
    first_wrong: dict[str, Line] = {}
    stop: str | None = "the block raised"
    try:
        with files.writing(Path(path)) as (draft, lines), recording(draft, **options) as first_wrong:
            try:
                yield result
                stop = None
            except SystemExit as exit_:
                stop = f"the program exited with {exit_.code}" if exit_.code else None
                raise
            finally:
                draft.has_ended_well = not stop
    finally:
        if draft and os.getpid() == pid:  # A forked child may leave the block too.
            lines += first_wrong.values()  # A full disk may have had no room for them.
            outcome = judge_capture(lines, check, backend, stop=stop, loss=draft.loss)
            result.fill(lines, draft.path, outcome)
            if not stop:
                _conclude(result, lines, check, backend)


def _conclude(result: CaptureResult, lines: list[Line], check: bool, backend: str | None) -> None:
    """Fails a block that is a test. Trouble with the file is only reported, since the program has work left to do."""
    if result.exit_code == 1:
        layers = ["{}: {} of {} judged calls are wrong. {}".format(*row) for row in wrong_layers(lines)]
        raise WrongCall("\n".join([*layers, str(result)]))
    if (check or backend) and (why := why_untested(result, check, backend)):
        raise AssertionError(f"{why}; {result}")
    if check or result.exit_code or result.unwatched:
        with contextlib.suppress(OSError):  # The log may be on the disk that is full.
            print(f"sdpa-harness: {result.verdict}", file=sys.stderr)


def validated_options(values: bool, check: bool, keep_going: bool, sample: int, backend: str | None) -> dict[str, Any]:
    if not isinstance(sample, int) or sample < 1:
        raise UsageError(f"the sample is one call in N, so N must be a whole number from 1 on, not {sample!r}")
    if keep_going and not check:
        raise UsageError("only a check can keep going after a wrong call; ask for the check too")
    if backend == "default":
        raise UsageError("the backend default is torch's own choice, so there is nothing to force")
    if backend:
        from sdpa_harness.capturing.hooks.sdpa import load_sdpa_backend

        load_sdpa_backend(backend)
    return {"values": values, "check": check, "keep_going": keep_going, "sample": sample, "backend": backend}


@contextlib.contextmanager
def recording(draft: files.Draft, **options: Any) -> Iterator[dict[str, Line]]:
    """Adds this process's calls to a draft that processes may share. Yields each module's first wrong call."""
    from sdpa_harness.capturing import dispatch, hooks
    from sdpa_harness.capturing.recorder import Recorder

    recorder = Recorder(draft, **options)
    ways = _WAYS | ({"dropout": "dropout"} if recorder.check else {})
    try:
        with _lock:
            hooks.recorders.append(recorder)
            for module in [each for each in ways if each not in _installed_ways]:
                _installed_ways.add(module)
                hooks.try_to_watch(ways[module], _install, module)
            hooks.report_unwatched()
        yield recorder.first_wrong
    finally:
        for name in dispatch.missed_operators():
            recorder.writer.add_unwatched(OUT_OF_REACH.format(name))
        recorder.writer.finish()
        with _lock, suppressing_ours():
            hooks.recorders.remove(recorder)
            if not hooks.recorders:
                _installed_ways.clear()
                hooks.unwatched.clear()
                _installed.close()


def _install(module: str) -> None:
    importlib.import_module(f"sdpa_harness.capturing.hooks.{module}").install(_installed)
