"""Says what a run did not test, so that a green one is not taken for more than it is."""

import textwrap
from collections import Counter

from sdpa_harness.report.examples import checks
from sdpa_harness.report.grouping import short_reason
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.results.records import EXECUTED, Run, family_of

_MAX_REASON = 72


def not_tested(run: Run) -> list[str]:
    header = run.header
    lines = _hardware(run)
    lines += [f"Only {header.reach} ran within {header.reach.limit}"] if header.reach else []
    lines += [f"Only shard {header.shard} of the cases ran"] if header.shard else []
    lines += [f"Only the cases with {' and '.join(header.where)} ran"] if header.where else []
    for backend, keywords in header.unused_keywords.items():
        lines.append(f"{backend} was never given {', '.join(keywords)}: --suite features tests that")
    return lines + _unavailable(run) + _declined(run)


def _hardware(run: Run) -> list[str]:
    environment, lines = run.header.environment, []
    if environment.is_stand_in:
        lines.append("No GPU kernel ran: the device is emulated, and only torch's host code is real")
    elif family_of(environment.platform) == "cpu":
        lines.append("No GPU kernel ran: this run was on the CPU")
    if interpreted := {each.backend for each in run.results if each.kernel and each.kernel.endswith("-interpreter")}:
        lines.append(f"{', '.join(sorted(interpreted))} ran in an interpreter: the source, not a compiled kernel")
    return lines


def _unavailable(run: Run) -> list[str]:
    backends = {result.backend for result in run.results}
    only_own_kernels = backends and all(":" in backend for backend in backends)
    missing: dict[str, list[str]] = {}
    for backend, reason in () if only_own_kernels else run.header.unavailable.items():
        missing.setdefault(reason, []).append(backend)
    # A backend that belongs to another device is no news, and must not push one that a switch keeps off out of view.
    reasons = sorted(missing, key=lambda reason: "and the device is" in reason)
    return [f"unavailable: {', '.join(missing[reason])} ({reason})" for reason in reasons]


def _reasons(run: Run) -> list[tuple[str, Counter[str]]]:
    reasons: dict[str, Counter[str]] = {}
    for result in run.results:
        if result.status not in EXECUTED and result.backend not in run.header.unavailable:
            reasons.setdefault(result.backend, Counter())[short_reason(result)] += 1
    return sorted(reasons.items())


def declined_section(run: Run) -> Section:
    items = [
        Item(
            f"{backend}: {checks(counts.total())}", [f"{count:,}: {reason}" for reason, count in counts.most_common(5)]
        )
        for backend, counts in _reasons(run)
    ]
    return Section("Not executed, by commonest reason", items=items)


def _declined(run: Run) -> list[str]:
    lines, totals = [], Counter(result.backend for result in run.results)
    for backend, counts in _reasons(run):
        share = f"{counts.total():,} of {totals[backend]:,}"
        why = "most often" if len(counts) > 1 else "because"
        reason = textwrap.shorten(counts.most_common(1)[0][0], _MAX_REASON, placeholder="...")
        lines.append(f"{backend} did not execute {share} checks" + f", {why}: {reason}" * bool(reason))
    return lines
