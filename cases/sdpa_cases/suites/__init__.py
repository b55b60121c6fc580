"""Named lists of cases. A suite is the same on every machine."""

import os
from collections.abc import Callable, Iterable

from sdpa_cases.case import Case
from sdpa_cases.errors import CaseError
from sdpa_cases.problem import Problem
from sdpa_cases.suites import own
from sdpa_cases.suites.huge import huge
from sdpa_cases.suites.nightly import nightly
from sdpa_cases.suites.pr import pr
from sdpa_cases.suites.regressions import regressions
from sdpa_cases.suites.smoke import smoke

SUITES: dict[str, Callable[[], Iterable[Case]]] = {
    build.__name__: build for build in (smoke, pr, nightly, regressions, huge)
}


def suite(name: str | os.PathLike[str]) -> list[Case]:
    """The cases of a built-in suite, a TOML file or `module:name`.

    Those of one problem stand side by side, so that they share a reference.
    """
    groups: dict[tuple[bool, Problem], list[Case]] = {}
    for case in dict.fromkeys(_cases(os.fspath(name))):
        groups.setdefault((case.is_misaligned or case.problem.invalid != "none", case.problem), []).append(case)
    # Misaligned tensors and invalid calls can end a CUDA context, so they come last.
    return [case for group in sorted(groups, key=lambda group: group[0]) for case in groups[group]]


def _cases(name: str) -> Iterable[Case]:
    if name in SUITES:
        return SUITES[name]()
    if name.lower().endswith(".toml"):
        return own.from_file(name)
    if ":" in name:
        return own.from_module(name)
    raise CaseError(f"unknown suite {name!r}; choose from {', '.join(SUITES)}, a .toml file, or module:name")
