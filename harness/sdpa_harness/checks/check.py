"""What a check is made of: a case, a backend and perhaps a guard. This module loads without torch."""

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
    measured: bool = False  # The guard's cost is measured after this check.
    is_extra: bool = False  # The plan added its backend or guard, which the user did not name.

    @property
    def key(self) -> CheckKey:
        return CheckKey(self.case.id, self.backend.name, self.guard.name if self.guard else None)

    @property
    def id(self) -> str:
        return "-".join(part for part in (self.backend.name, self.guard and self.guard.name, self.case.id) if part)

    def result(self, **fields: Any) -> Result:
        return Result(**self.key._asdict(), **fields)
