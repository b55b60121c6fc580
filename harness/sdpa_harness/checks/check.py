"""Defines a check: a test case, a backend and perhaps a guard (a workaround that wraps SDPA). It needs no torch."""

from dataclasses import dataclass
from typing import Any

from sdpa_cases import Case
from sdpa_harness.results.records import CheckKey, Result
from sdpa_harness.targets import Target


@dataclass(frozen=True)
class Check:
    case: Case
    backend: Target
    guard: Target | None = None
    measures_guard_cost: bool = False  # The guard's cost is measured after this check.
    is_extra: bool = False  # The backend or guard was added by default, and not named by the user.

    @property
    def key(self) -> CheckKey:
        return CheckKey(self.case.id, self.backend.name, self.guard.name if self.guard else None)

    @property
    def id(self) -> str:
        return "-".join(part for part in (self.backend.name, self.guard and self.guard.name, self.case.id) if part)

    def result(self, **fields: Any) -> Result:
        return Result(**self.key._asdict(), **fields)
