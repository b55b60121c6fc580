"""Tells whether each guard can go. That rests on the newest runs of each timeline that is still being run."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from sdpa_harness.history.faults import Entry, Heading
from sdpa_harness.history.timelines import Timeline

_CAN_GO, _KEEP, _UNDECIDED = _ADVICE = ("Can go", "Keep", "No verdict")


class Need(NamedTuple):
    advice: str
    words: str
    purpose: str | None = None  # The guard was written for this kernel, which the newest runs did not try it on.


def needs(timeline: Timeline, table: pd.DataFrame) -> Iterator[tuple[str, Need]]:
    plain = table[table["guard"].isna() & (table["status"] == "pass")]
    helped = {case for run in timeline.runs for each in run.guards for case in (*each.mends, *each.enables)}
    last_pass = plain[plain["case"].isin(helped)].groupby(["case", "backend"], observed=True)["run"].max().to_dict()
    for guard in sorted({each.guard for run in timeline.runs for each in run.guards}):
        own = {at: [each for each in run.guards if each.guard == guard] for at, run in enumerate(timeline.runs)}
        own = {at: verdicts for at, verdicts in own.items() if verdicts}
        # A check relies on the guard until a later run has passed it without.
        relying = [
            (at, each.backend, kind)
            for at, verdicts in own.items()
            for each in verdicts
            for kind, cases in (("mends", each.mends), ("enables", each.enables))
            if any(last_pass.get((case, each.backend), -1) < at for case in cases)
        ]
        if relying:
            at = relying[-1][0]
            only_runs = all(kind == "enables" for _, _, kind in relying)
            words = "needed" + (
                f" for calls that {' or '.join(sorted({each[1] for each in relying}))} declines" if only_runs else ""
            )
            yield guard, Need(_KEEP, words + (f" (last seen in {timeline.names[at]})" if at < max(own) else ""))
            continue
        newest = [at for at in own if timeline.are_one_job(at, range(at + 1, len(timeline.runs)))]
        tested = [each for at in newest for each in own[at] if each.pairs or each.is_in_doubt]
        if not any(each.pairs for each in tested):
            yield guard, Need(_UNDECIDED, "untested in the newest run")
        elif any(each.is_ineffective or each.is_in_doubt or each.word == "ineffective" for each in tested):
            yield guard, Need(_UNDECIDED, "inconclusive" if any(each.is_in_doubt for each in tested) else "ineffective")
        else:
            last = max((at for at in own if any(each.mends or each.enables for each in own[at])), default=None)
            since = [at for at in own if last is not None and at > last and any(each.pairs for each in own[at])]
            words = f"not needed since {timeline.names[since[0]]}" if since else "not needed in any run"
            words += " (harmful)" if any(each.breaks for each in tested) else ""
            purposes = [timeline.runs[at].untested_purposes for at in newest]
            untried = [part for part in guard.split("+") if all(part in each for each in purposes)]
            yield guard, Need(_CAN_GO, words, purposes[0][untried[0]] if untried else None)


def guard_entries(timelines: Sequence[Timeline], found: Sequence[dict[str, Need]]) -> list[Entry]:
    """`found` has each timeline's needs. Guards with the same advice share an entry."""
    live = {timeline.title: own for timeline, own in zip(timelines, found, strict=True) if timeline.is_still_run}
    alike: dict[tuple[str, str], list[str]] = {}
    for guard in sorted({guard for own in found for guard in own}):
        everywhere = {title: own.get(guard, Need(_UNDECIDED, "untested")) for title, own in live.items()}
        advices, purposes = zip(*((need.advice, need.purpose) for need in everywhere.values()), strict=True)
        places: dict[str, list[str]] = {}
        for title, need in sorted(everywhere.items(), key=lambda pair: pair[1].advice != _KEEP):
            places.setdefault(need.words, []).append(title)
        words = "; ".join(f"{state} on {' and '.join(titles)}" for state, titles in places.items())
        advice = _KEEP if _KEEP in advices else _UNDECIDED if _UNDECIDED in advices or all(purposes) else _CAN_GO
        words += f", but it was written for {purposes[0]}, which did not run" if all(purposes) else ""
        alike.setdefault(
            (advice, words + (", and no other platform was tested" if advice == _CAN_GO else "")), []
        ).append(guard)
    ordered = sorted(alike, key=lambda pair: _ADVICE.index(pair[0]))
    return [
        Entry(Heading.GUARDS, f"{advice}: {', '.join(alike[advice, words])}: {words}", []) for advice, words in ordered
    ]
