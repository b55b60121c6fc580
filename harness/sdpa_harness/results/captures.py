"""Sums up the counts in a capture (the record of a program's attention calls), and gives it its exit code.

The `capture` command and the `capture` block both show this verdict, and decide nothing.
"""

from collections import Counter
from collections.abc import Sequence

from sdpa_cases.captured import Line
from sdpa_harness.results.judge import Outcome

FULL = "the capture is full"  # This is the reason for a call that is neither recorded nor judged.
OUT_OF_REACH = "a kernel of {} that no hook can reach"


class Totals:
    def __init__(self, lines: Sequence[Line]) -> None:
        self.seen, self.judged = sum(line.calls for line in lines), sum(line.judged for line in lines)
        self.failed, self.backwards = sum(line.failed for line in lines), sum(line.backwards for line in lines)
        self.cases = list(dict.fromkeys(line.case for line in lines if line.case))
        self.unwatched = list(dict.fromkeys(line.unwatched for line in lines if line.unwatched))
        self.reasons, self.kernels = Counter[str](), Counter[str]()
        self.judged_kernels = {line.kernel for line in lines if line.judged}
        for line in lines:
            self.reasons += {line.unjudged: line.calls - line.judged}
            self.kernels += {line.kernel: line.calls}

    def __str__(self) -> str:
        text = f"calls seen: {self.seen:,}; judged: {self.judged:,}"
        if self.failed:
            text += f", and {self.failed:,} {'is' if self.failed == 1 else 'are'} wrong"
        elif self.judged:
            text += ", and none is wrong"
        if self.backwards:
            text += f"; backwards judged: {self.backwards:,}"
        text += f"; not judged: {self.seen - self.judged:,}"
        if reasons := "; ".join(f"{calls:,} because {reason}" for reason, calls in self.reasons.most_common()):
            text += f" ({reasons})"
        return "; not watched: ".join([text, *self.unwatched])


def judge_capture(
    lines: Sequence[Line], check: bool, backend: str | None, *, stop: str | None, loss: str | None
) -> Outcome:
    """`stop` says how the program has failed or was stopped, and `loss` why something could not be written."""
    totals = Totals(lines)
    # A wrong call ends the program on purpose, so it outranks the rest. Its count may be lost while its line is not.
    if totals.failed or any(line.wrong for line in lines):
        return Outcome(1, f"a call is wrong; {totals}")
    gaps = [
        stop and stop + ("; its calls up to then are kept" if totals.cases else ""),
        loss and f"the capture is incomplete: {loss}",
        why_untested(totals, check, backend),
        None if totals.cases else "no call could be recorded",
        f"{FULL}; --sample records fewer calls" if totals.reasons[FULL] else None,
    ]
    return Outcome.of(gaps=[f"{gap}; {totals}" for gap in gaps if gap], wrong=None, otherwise=str(totals))


def why_untested(totals: Totals, check: bool, backend: str | None) -> str | None:
    if not totals.seen:
        return "no attention call was seen; transformers' eager attention makes none"
    if check and not totals.judged:
        return "no call could be judged"
    if check and OUT_OF_REACH.format("aten::scaled_dot_product_attention") in totals.unwatched:
        return "some calls may have gone unseen"
    kernels = {backend, "compiled"} if backend == "math" else {backend}
    if backend and kernels.isdisjoint(totals.kernels):
        return f"{backend} took no call"
    if backend and check and kernels.isdisjoint(totals.judged_kernels):
        return f"no call of {backend} could be judged"
    return None


def wrong_layers(lines: Sequence[Line]) -> list[tuple[str, str, str, str]]:
    """Returns each layer with a wrong call: its name, its wrong and its judged calls, and its first finding."""
    rows = {}
    for line in lines:
        if line.wrong and line.module not in rows:
            totals = Totals([each for each in lines if each.module == line.module])
            rows[line.module] = (line.module, f"{totals.failed:,}", f"{totals.judged:,}", line.wrong[0])
    return list(rows.values())
