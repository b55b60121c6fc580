"""Starts and ends the recording of a process's attention calls, provides the `capture` block, and sums up the counts.

The `capture` command imports this module too, and need not wait for torch, so the hooks are imported on first use.
"""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sdpa_cases.captured import Line
from sdpa_harness.capturing import files
from sdpa_harness.errors import UsageError, WrongCall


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
        sample: record the first call of each shape and layout, and then one in this many of each module's calls.
        backend: send SDPA calls to this backend, wherever it supports them.
    """
    options = validated_options(values, check, keep_going, sample, backend)
    with (
        files.writing(Path(path)) as draft,
        files.counting(draft.path) as (counters, lines),
        recording(draft.path, counters, **options) as first_wrong,
    ):
        yield
    totals = Totals(lines)
    if keep_going and totals.failed:
        rows = wrong_layers([*lines, *first_wrong.values()])
        layers = ["{}: {} of {} judged calls are wrong. {}".format(*row) for row in rows]
        raise WrongCall("\n".join([*layers, str(totals)]))
    if check:
        print(f"sdpa-harness: {totals}", file=sys.stderr)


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
def recording(path: str | Path, counters: str | Path, **options: Any) -> Iterator[dict[str, Line]]:
    """Adds this process's calls to a capture file that processes may share. Yields each module's first wrong call."""
    from sdpa_harness.capturing import hooks
    from sdpa_harness.capturing.hooks import compiler, flex, multi_head, registries, sdpa
    from sdpa_harness.capturing.recorder import Recorder

    recorder = Recorder(Path(path), Path(counters), **options)
    with contextlib.ExitStack() as stack:
        if not hooks.recorders:
            for module in (compiler, sdpa, multi_head, flex, registries):
                module.install(stack)
        hooks.recorders.append(recorder)
        stack.callback(hooks.recorders.remove, recorder)
        yield recorder.first_wrong
    if recorder.calls and not compiler.IS_SUPPORTED:
        files.append(Path(path), Line(note="torch.compile was off, since recording compiled code needs torch 2.8"))


class Totals:
    """Sums up the counts in a capture's lines."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self.seen, self.judged = sum(line.calls for line in lines), sum(line.judged for line in lines)
        self.failed, self.backwards = sum(line.failed for line in lines), sum(line.backwards for line in lines)
        self.reasons, self.kernels = Counter[str](), Counter[str]()
        for line in lines:
            self.reasons[line.unjudged] += line.calls - line.judged
            self.kernels[line.kernel] += line.calls

    def __str__(self) -> str:
        text = f"calls seen: {self.seen:,}; judged: {self.judged:,}"
        if self.failed:
            text += f", and {self.failed:,} {'is' if self.failed == 1 else 'are'} wrong"
        elif self.judged:
            text += ", and none is wrong"
        if self.backwards:
            text += f"; backwards judged: {self.backwards:,}"
        text += f"; not judged: {self.seen - self.judged:,}"
        reasons = "; ".join(f"{calls:,} because {reason}" for reason, calls in (+self.reasons).most_common())
        return f"{text} ({reasons})" if reasons else text


def wrong_layers(lines: Sequence[Line]) -> list[tuple[str, str, str, str]]:
    """Returns each layer with a wrong call: its name, its wrong and its judged calls, and its first finding."""
    rows = {}
    for line in lines:
        if line.wrong and line.module not in rows:
            totals = Totals([each for each in lines if each.module == line.module])
            rows[line.module] = (line.module, f"{totals.failed:,}", f"{totals.judged:,}", line.wrong[0])
    return list(rows.values())
