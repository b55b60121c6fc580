"""Named lists of cases. A suite is the same on every machine."""

from collections.abc import Callable, Iterable

from sdpa_cases.case import Case
from sdpa_cases.errors import require_choice
from sdpa_cases.problem import Problem
from sdpa_cases.suites.pr import pr
from sdpa_cases.suites.smoke import smoke

SUITES: dict[str, Callable[[], Iterable[Case]]] = {"smoke": smoke, "pr": pr}


def suite(name: str) -> list[Case]:
    """The cases of a suite, with those of one problem side by side so that they share a reference."""
    require_choice("suite", name, SUITES)
    groups: dict[tuple[bool, Problem], list[Case]] = {}
    for case in dict.fromkeys(SUITES[name]()):
        risky = "misaligned" in vars(case.layouts).values() or case.problem.invalid != "none"
        groups.setdefault((risky, case.problem), []).append(case)
    # Misaligned tensors and invalid calls can end a CUDA context, so they come last.
    return [case for group in sorted(groups, key=lambda group: group[0]) for case in groups[group]]
