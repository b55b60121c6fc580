"""Holds the options of a run, from the command line or pytest, and validates them as far as possible without torch."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import sdpa_cases
from sdpa_cases import Case, CaseError
from sdpa_cases.case import USERS_MODEL
from sdpa_cases.selection import matching
from sdpa_cases.suites import FITTED, in_running_order, is_capture
from sdpa_cases.suites.own import from_capture
from sdpa_cases.suites.regressions import find_case
from sdpa_harness.errors import UsageError, require_name
from sdpa_harness.guard_specs import BUILT_IN_SPECS
from sdpa_harness.origins import origin_of
from sdpa_harness.results.records import DEFAULT_TIMEOUT
from sdpa_harness.targets import Target

DEFAULT_SUITE = "smoke"
MAX_TIMEOUT = 86400
MAX_REPEAT = 10**6
_FIELD_OF_OPTION = {
    **{"case": "case_ids", "backend": "backends", "guard": "guards", "require": "required"},
    **{"model": "models", "patch": "patches"},
}


@dataclass(frozen=True, kw_only=True)
class Request:
    suite: str | None = None
    case_ids: Sequence[str] = ()
    backends: Sequence[str] = ()
    guards: Sequence[str] = ()
    models: Sequence[str] = ()
    patches: Sequence[str] = ()
    callables: Mapping[str, Target] = field(default_factory=dict)  # A test has passed these functions themselves.
    device: str | None = None
    required: Sequence[str] = ()
    gate: str | None = None
    fail_on: Sequence[str] = ()
    baseline: str | None = None
    base: str | None = None
    known_issues: Sequence[str | Path] = ()
    shard: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    values: str | None = None
    repeat: int = 0
    where: Sequence[str] = ()
    label: str | None = None
    minutes: float | None = None

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Request":
        """Reads the options of `run` under their own names. It skips those that are None, or no part of a request."""
        given = {_FIELD_OF_OPTION.get(name, name): value for name, value in options.items() if value is not None}
        return cls(**{each.name: given[each.name] for each in fields(cls) if each.name in given})

    def __post_init__(self) -> None:
        if self.suite and self.case_ids and not self.capture:
            raise UsageError("give a suite or cases, not both")
        if self.values not in (None, "real", "generated") or (self.values and not self.capture):
            raise UsageError("values are real or generated, and need a capture as the suite")
        if self.backends and (left_out := [name for name in self.required if name not in self.backends]):
            raise UsageError(f"{left_out[0]} is required, but the chosen backends are {', '.join(self.backends)}")
        if self.gate in ("all", "none", ""):
            raise UsageError("a gate is a guard; for unguarded checks alone, choose the guard 'none'")
        for name in (*self.guards, self.gate):
            if name and name not in ("all", "none", *self.patches, *self.callables):
                for part in name.split("+"):
                    require_name("guard", part, [*BUILT_IN_SPECS, "all", "none"])
        if both := set(self.patches) & set(self.guards):
            raise UsageError(f"{both.pop()} is given as a guard and as a patch; a patch is one that takes a model")
        if not 0 < self.timeout <= MAX_TIMEOUT:
            raise UsageError(f"the timeout must be above 0 and at most {MAX_TIMEOUT} seconds, not {self.timeout:g}")
        if not 0 <= self.repeat <= MAX_REPEAT:
            raise UsageError(f"a check can be repeated 0 to {MAX_REPEAT:,} times, not {self.repeat:,}")
        if self.minutes is not None and not 0 < self.minutes < math.inf:
            raise UsageError(f"--minutes must be a number above 0, not {self.minutes:g}")
        self.shard_slice()
        self.chosen([])

    @property
    def capture(self) -> str | None:
        return self.suite if self.suite and is_capture(self.suite) else None

    @property
    def suite_name(self) -> str | None:
        if self.case_ids:
            return self.capture
        return DEFAULT_SUITE if self.suite is None and not self.models else self.suite

    @property
    def named_guards(self) -> list[str]:
        guards = (each for name in self.guards for each in (BUILT_IN_SPECS if name == "all" else [name]))
        return [name for name in dict.fromkeys([*guards, *self.patches, self.gate]) if name is not None]

    def only_diagnoses(self, backend: str) -> bool:
        """Built-in guards were not written for a user's kernel. Unless named, they are tried only on its failures."""
        return not self.named_guards and origin_of(backend).is_users_code

    def target(self, name: str) -> Target:
        return replace(self.callables.get(name, Target(name)), is_patch=name in self.patches)

    def is_from_a_program(self, case: Case) -> bool:
        """Returns whether a program or model made this call. Other cases are too small for timings to mean much."""
        return bool(self.capture) or case.problem.is_model

    @property
    def fitted_suite(self) -> str | None:
        """The suite's name, if a case that a backend does not support may be replaced by the nearest that it does."""
        return self.suite_name if self.suite_name in FITTED else None

    @cached_property
    def modules(self) -> dict[Case, list[str]]:
        """The names of the modules that made each captured call."""
        return from_capture(self.capture, "generated" if self.case_ids else self.values) if self.capture else {}

    def cases(self) -> list[Case]:
        try:
            if self.modules and not self.case_ids:
                cases = in_running_order(self.modules)
            elif self.case_ids or self.suite_name is None:
                cases = list(map(find_case, self.case_ids))
            else:
                cases = sdpa_cases.suite(self.suite_name)
            return list(dict.fromkeys([*cases, *(Case.from_id(USERS_MODEL + name) for name in self.models)]))
        except CaseError as error:
            raise UsageError(str(error)) from None

    def chosen(self, cases: Sequence[Case]) -> list[Case]:
        """Returns the cases that meet the conditions of `where`. A model that is named is always chosen."""
        try:
            return list(
                dict.fromkeys([*matching(cases, self.where), *(each for each in cases if each.problem.function)])
            )
        except CaseError as error:
            raise UsageError(str(error)) from None

    def shard_slice(self) -> slice:
        match = re.fullmatch(r"([0-9]+)/([0-9]+)", self.shard or "1/1")
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise UsageError(f"a shard is I/N with I from 1 to N, such as 2/4, not {self.shard!r}")
        return slice(int(match[1]) - 1, None, int(match[2]))
