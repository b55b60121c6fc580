"""Reports which axis values, and which pairs and triples of them, each backend executed or declined to run."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from sdpa_cases import Case
from sdpa_cases.generate.covering import ABSENT, FactorValue, Row, Space
from sdpa_cases.generate.factors import FACTORS, KERNELS, kernel_space, row_of, rows_of, space_within
from sdpa_harness.report.grouping import short_reason
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.results.records import EXECUTED, Run, case_of

_MAX_MISSING = 10
_TUPLE_SIZES = {"pairs": 2, "triples": 3}


@dataclass
class Coverage:
    """The cases that one backend executed and declined. A row describes a case by its factors, such as its dtype."""

    backend: str
    space: Space  # The space holds the rows that the backend is meant to support.
    executed: list[Row] = field(default_factory=list)
    declined: list[Row] = field(default_factory=list)
    reasons: Counter[str] = field(default_factory=Counter)

    @functools.cached_property
    def shares(self) -> list[str]:
        """How many of the pairs, and of the triples, were executed."""
        totals = [self.space.count(self.space.uncovered([], strength)) for strength in (2, 3)]
        missing = [self.space.count(self.space.uncovered(self.executed, strength)) for strength in (2, 3)]
        return [f"{total - count:,} of {total:,}" for total, count in zip(totals, missing, strict=True)]


def coverage_of_run(run: Run) -> list[Coverage]:
    """Returns each backend's coverage. A guard changes what the kernel gets, so only unguarded checks count."""
    found: dict[str, Coverage] = {}
    distinct: dict[tuple[FactorValue, ...], Row] = {}

    @functools.lru_cache(maxsize=1)  # A case's results follow each other.
    def shared_row(case_id: str) -> Row:
        row = row_of(case_of(case_id))
        return distinct.setdefault(tuple(row.items()), row)

    for result in (each for each in run.results if each.guard is None):
        case = case_of(result.case)
        if case.problem.is_dense and case.problem.invalid == "none":
            if result.backend not in found:
                found[result.backend] = Coverage(result.backend, _space_of(result.backend, run))
            coverage = found[result.backend]
            if result.status not in EXECUTED:
                coverage.declined.append(shared_row(result.case))
                coverage.reasons[short_reason(result)] += 1
            elif not case.problem.is_empty:  # An empty call reaches no kernel.
                coverage.executed.append(shared_row(result.case))
    return [found[backend] for backend in sorted(found)]


def _space_of(backend: str, run: Run) -> Space:
    """Returns the rows that a backend should support: all, as for `math`, if it is `default` or declares no limits."""
    if supported := run.header.takes.get(backend):
        return space_within(supported)
    return kernel_space(backend if backend in KERNELS else "math")


def coverage_of_suite(cases: Iterable[Case]) -> list[Coverage]:
    """Returns what each kernel would execute if it supports the calls that torch's source says it does."""
    rows = rows_of(cases)
    supported = {kernel: filter(kernel_space(kernel, misaligned=True).admits, rows) for kernel in sorted(KERNELS)}
    return [Coverage(kernel, kernel_space(kernel), list(executed)) for kernel, executed in supported.items()]


def overview(coverages: Sequence[Coverage]) -> Section:
    rows = [[each.backend, f"{len(each.executed):,}", *each.shares] for each in coverages]
    return Section("Coverage of what each kernel is meant to support", ["backend", "cases", *_TUPLE_SIZES], rows)


def details(coverage: Coverage) -> Section:
    executed = Counter(value for row in coverage.executed for value in row.items())
    declined = Counter(value for row in coverage.declined for value in row.items())
    items = []
    for factor, listed in FACTORS.items():
        seen = sorted(value for name, value in executed + declined if name == factor)
        values = [value for value in dict.fromkeys([*listed, *seen]) if value != ABSENT]
        ran = ", ".join(f"{value} ({executed[factor, value]:,})" for value in values if executed[factor, value])
        unused = [value for value in values if not executed[factor, value]]
        never = {
            "always declined": [value for value in unused if declined[factor, value]],
            "not tried": [value for value in unused if not declined[factor, value]],
        }
        notes = (f"{why}: {', '.join(which)}" for why, which in never.items() if which)
        items.append(Item(f"{factor}: {'; '.join([ran or 'none', *notes])}"))
    for name, strength in _TUPLE_SIZES.items():
        if missing := coverage.space.tuples(coverage.space.uncovered(coverage.executed, strength)):
            lines = [", ".join(f"{factor}={value}" for factor, value in each) for each in missing[:_MAX_MISSING]]
            items.append(Item(f"{len(missing):,} {name} are missing, such as", lines))
            break  # A missing pair implies missing triples, so those are not listed.
    if coverage.reasons:
        lines = [f"{count:,}: {reason}" for reason, count in coverage.reasons.most_common()]
        items.append(Item(f"{len(coverage.declined):,} cases were not executed", lines))
    return Section(f"{coverage.backend}: cases by value", items=items)
