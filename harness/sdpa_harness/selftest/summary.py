"""Builds the self-test's report."""

from sdpa_harness.report.causes import MAX_ITEMS
from sdpa_harness.report.examples import failure_lines
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.report.summary import Summary
from sdpa_harness.results.judge import Outcome
from sdpa_harness.selftest.faults import DENSE_FAULTS, FAULTS
from sdpa_harness.selftest.trial import Tally, peer_subset

MAX_SHARE_OF_ZEROS = 0.01


def summarize_trial(tally: Tally, context: str, *, with_faults: bool) -> Summary:
    expected_faults = list(FAULTS) if with_faults else []
    missed = [name for name in expected_faults if name not in tally.catches]
    sections = [_correct_kernels(tally), _faults(tally, missed), _peers(tally), _zeros(tally)]
    blind = tally.zeros["passed"] >= MAX_SHARE_OF_ZEROS * max(tally.zeros["checks"], 1)
    caught = f"{len(expected_faults) - len(missed)} of {len(expected_faults)} planted faults caught, "
    alarms = f"{len(tally.false_alarms):,} false alarms in {tally.correct_checks.total():,} checks"
    verdict = (caught if expected_faults else "") + alarms + (", and zeros pass too often" if blind else "")
    outcome = Outcome(int(bool(missed or tally.false_alarms or blind)), verdict)
    return Summary(outcome, [context], [section for section in sections if section.rows or section.items])


def _correct_kernels(tally: Tally) -> Section:
    rows = []
    for name, checks in tally.correct_checks.items():
        alarms = sum(result.backend.removeprefix("selftest:") == name for result in tally.false_alarms)
        rows.append([name, f"{checks:,}", f"{alarms:,}", f"{tally.budget_used.get(name, 0):.2f}"])
    items = [Item(f"{each.backend} on {each.case}", failure_lines(each)) for each in tally.false_alarms[:MAX_ITEMS]]
    return Section("Correct kernels", ["kernel", "checks", "false alarms", "budget used"], sorted(rows), items)


def _faults(tally: Tally, missed: list[str]) -> Section:
    rows = [
        [name, ", ".join(sorted({finding.kind for finding in result.findings})), result.case]
        for name in FAULTS
        if (result := tally.catches.get(name))
    ]
    items = [Item(f"MISSED: {name}", [FAULTS[name].__doc__ or ""]) for name in missed]
    return Section("Planted faults", ["fault", "findings", "first caught on"], rows, items)


def _peers(tally: Tally) -> Section:
    rows = [
        [
            rule,
            f"{len(caught)} of {len(DENSE_FAULTS)}",
            f"{tally.subset_false_alarms[rule]:,} of {tally.subset_checks:,}",
        ]
        for rule, caught in tally.subset_catches.items()
        if tally.subset_checks
    ]
    return Section(
        f"Rules compared, on {len(peer_subset())} cases of smoke", ["rule", "faults caught", "false alarms"], rows
    )


def _zeros(tally: Tally) -> Section:
    zeros = tally.zeros
    text = f"passes {zeros['passed']:,} of {zeros['checks']:,} checks"
    text += f"; without the invariants it would pass {zeros['invariant_only']:,} more"
    return Section("A kernel that returns zeros", items=[Item(text)])
