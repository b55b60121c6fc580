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
    pickled_model: Target | None = None  # A test has passed the function of a user's model itself, and not its name.

    @property
    def model(self) -> Target | None:
        """The function that makes a user's own model, if the case is one."""
        return (self.pickled_model or Target(self.case.problem.function)) if self.case.problem.function else None

    @property
    def patch(self) -> Target | None:
        return self.guard if self.guard and self.guard.is_patch else None

    @property
    def key(self) -> CheckKey:
        return CheckKey(self.case.id, self.backend.name, self.guard.name if self.guard else None)

    @property
    def id(self) -> str:
        return "-".join(part for part in (self.backend.name, self.guard and self.guard.name, self.case.id) if part)

    def result(self, **fields: Any) -> Result:
        return Result(**self.key._asdict(), **fields)
