"""Reports which axis values, pairs and triples each backend really executed, and what it declined."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from sdpa_cases import Case
from sdpa_cases.coverage.aims import AIMS, FACTORS, Levels, space, space_within
from sdpa_cases.coverage.arrays import rows_of
from sdpa_cases.coverage.factors import row_of
from sdpa_cases.coverage.space import ABSENT, Level, Row, Space
from sdpa_cases.kinds.dense import DenseProblem
from sdpa_harness.report.grouping import short_reason
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.results.records import EXECUTED, Run, case_of

MAX_MISSING = 10
_STRENGTHS = {"pairs": 2, "triples": 3}


@dataclass
class Coverage:
    backend: str
    executed: list[Row] = field(default_factory=list)
    declined: list[Row] = field(default_factory=list)
    reasons: Counter[str] = field(default_factory=Counter)
    takes: Levels = field(default_factory=dict)  # These are the levels of a kernel that has declared its limits.

    @functools.cached_property
    def aimed(self) -> Space:
        """The space that is the target. `default` and kernels without limits get the whole space, as `math` does."""
        return space_within(self.takes) if self.takes else space(self.backend if self.backend in AIMS else "math")

    @functools.cached_property
    def shares(self) -> list[str]:
        counts = [[self.aimed.count(self.aimed.uncovered(rows, n)) for rows in ([], self.executed)] for n in (2, 3)]
        return [f"{promised - missing:,} of {promised:,}" for promised, missing in counts]

    def missing(self, strength: int) -> list[tuple[Level, ...]]:
        return self.aimed.tuples(self.aimed.uncovered(self.executed, strength))


def coverage_of_run(run: Run) -> list[Coverage]:
    """Returns each backend's coverage. A guard changes what the kernel gets, so only unguarded checks count."""
    found: dict[str, Coverage] = {}
    distinct: dict[tuple[Level, ...], Row] = {}

    @functools.lru_cache(maxsize=1)  # A case's results follow each other.
    def shared_row(case_id: str) -> Row:
        row = row_of(case_of(case_id))
        return distinct.setdefault(tuple(row.items()), row)

    for result in (each for each in run.results if each.guard is None):
        case = case_of(result.case)
        if type(case.problem) is DenseProblem and case.problem.invalid == "none":
            takes = run.header.takes.get(result.backend, {})
            coverage = found.setdefault(result.backend, Coverage(result.backend, takes=takes))
            if result.status not in EXECUTED:
                coverage.declined.append(shared_row(result.case))
                coverage.reasons[short_reason(result)] += 1
            elif not case.problem.is_empty:  # An empty call reaches no kernel.
                coverage.executed.append(shared_row(result.case))
    return [found[backend] for backend in sorted(found)]


def coverage_of_suite(cases: Iterable[Case]) -> list[Coverage]:
    """Returns what each kernel would execute if it takes the calls that torch's source says it does."""
    rows = rows_of(cases)
    return [Coverage(aim, list(filter(space(aim, misaligned=True).admits, rows))) for aim in sorted(AIMS)]


def overview(coverages: Sequence[Coverage]) -> Section:
    rows = [[each.backend, f"{len(each.executed):,}", *each.shares] for each in coverages]
    return Section("Coverage of what each kernel is meant to take", ["backend", "cases", *_STRENGTHS], rows)


def details(coverage: Coverage) -> Section:
    executed, declined = (
        Counter(level for row in rows for level in row.items()) for rows in (coverage.executed, coverage.declined)
    )
    items = []
    for factor, listed in FACTORS.items():
        seen = sorted(value for name, value in executed + declined if name == factor)
        values = [value for value in dict.fromkeys([*listed, *seen]) if value != ABSENT]
        ran = ", ".join(f"{value} ({executed[factor, value]:,})" for value in values if executed[factor, value])
        idle = [value for value in values if not executed[factor, value]]
        never = {
            "always declined": [value for value in idle if declined[factor, value]],
            "not tried": [value for value in idle if not declined[factor, value]],
        }
        notes = (f"{why}: {', '.join(which)}" for why, which in never.items() if which)
        items.append(Item(f"{factor}: {'; '.join([ran or 'none', *notes])}"))
    for name, strength in _STRENGTHS.items():
        if missing := coverage.missing(strength):
            lines = [", ".join(f"{factor}={value}" for factor, value in each) for each in missing[:MAX_MISSING]]
            items.append(Item(f"{len(missing):,} {name} are missing, such as", lines))
            break  # A missing pair implies missing triples, so those are not listed.
    if coverage.reasons:
        lines = [f"{count:,}: {reason}" for reason, count in coverage.reasons.most_common()]
        items.append(Item(f"{len(coverage.declined):,} cases were not executed", lines))
    return Section(f"{coverage.backend}: cases by value", items=items)
