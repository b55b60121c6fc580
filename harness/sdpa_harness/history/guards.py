"""Tells whether each guard can go. That rests on the newest runs of each timeline that is still being run."""

from typing import Any, NamedTuple

import pandas as pd

from sdpa_harness.history.faults import Entry, Heading
from sdpa_harness.history.timelines import Timeline
from sdpa_harness.results.guard_verdicts import GuardVerdict
from sdpa_harness.results.records import EXECUTED

_CAN_GO, _KEEP, _UNDECIDED = _ADVICE = ("Can go", "Keep", "No verdict")


class Need(NamedTuple):
    advice: str
    words: str
    purpose: str | None = None  # The guard was written for this kernel, which the newest runs did not try it on.


def needs(timeline: Timeline, table: pd.DataFrame) -> dict[str, Need]:
    latest = table[table["guard"].isna() & table["status"].isin(EXECUTED)].drop_duplicates("check", keep="last")
    last_pass = latest[latest["status"] == "pass"].set_index(["case", "backend"])["run"].to_dict()
    verdicts: dict[str, list[tuple[int, GuardVerdict]]] = {}
    for at, run in enumerate(timeline.runs):
        for each in run.guards:
            verdicts.setdefault(each.guard, []).append((at, each))
    return {guard: _need(timeline, own, last_pass) for guard, own in verdicts.items()}


def _need(timeline: Timeline, verdicts: list[tuple[int, GuardVerdict]], last_pass: dict[Any, int]) -> Need:
    helped = [(at, each, case) for at, each in verdicts for case in (*each.mends, *each.enables)]
    # A check relies on the guard unless it has passed without it since, and has not failed again.
    if relying := [(at, each) for at, each, case in helped if last_pass.get((case, each.backend), -1) < at]:
        words = "needed" if any(each.mends for _, each in relying) else "needed only for declined calls"
        last = relying[-1][0]
        return Need(_KEEP, words if timeline.is_current(last) else f"{words} (last seen in {timeline.names[last]})")
    newest = [(at, each) for at, each in verdicts if timeline.is_current(at)]
    if not any(each.pairs for _, each in newest):
        return Need(_UNDECIDED, "untested in the newest run")
    if any(each.is_in_doubt for _, each in newest):
        return Need(_UNDECIDED, "inconclusive")
    if any(each.is_ineffective or each.word == "ineffective" for _, each in newest):
        return Need(_UNDECIDED, "ineffective")
    since = [at for at, each in verdicts if helped and at > helped[-1][0] and each.pairs]
    words = f"not needed since {timeline.names[since[0]]}" if since else "not needed in any run"
    purposes = [timeline.runs[at].untested_purposes for at, _ in newest]
    untried = (purposes[0][part] for part in newest[0][1].guard.split("+") if all(part in each for each in purposes))
    return Need(_CAN_GO, words + (" (harmful)" if any(each.breaks for _, each in newest) else ""), next(untried, None))


def guard_entries(found: dict[str, dict[str, Need]]) -> list[Entry]:
    """`found` has the needs of each timeline that is still being run. Guards with the same advice share an entry."""
    alike: dict[tuple[str, str], list[str]] = {}
    for guard in sorted({guard for own in found.values() for guard in own}):
        everywhere = {title: own.get(guard, Need(_UNDECIDED, "untested")) for title, own in found.items()}
        advices, _, purposes = zip(*everywhere.values(), strict=True)
        advice = _KEEP if _KEEP in advices else _UNDECIDED if _UNDECIDED in advices or all(purposes) else _CAN_GO
        places: dict[str, list[str]] = {}
        for title in sorted(everywhere, key=lambda title: everywhere[title].advice != _KEEP):
            places.setdefault(everywhere[title].words, []).append(title)
        words = "; ".join(f"{state} on {' and '.join(titles)}" for state, titles in places.items())
        words += f", but it was written for {purposes[0]}, which did not run" if all(purposes) else ""
        words += "; this says nothing of other platforms" if advice == _CAN_GO else ""
        alike.setdefault((advice, words), []).append(guard)
    ordered = sorted(alike, key=lambda pair: _ADVICE.index(pair[0]))
    return [Entry(Heading.GUARDS, f"{pair[0]}: {', '.join(alike[pair])}: {pair[1]}", []) for pair in ordered]
