import functools
from collections.abc import Iterator
from pathlib import Path

import msgspec

from sdpa_cases.case import Case


class Report(msgspec.Struct, forbid_unknown_fields=True):
    """A fault that was reported or is suspected, with the case that holds its trigger."""

    fault: str
    case: str
    link: str | None = None


@functools.cache
def reports() -> dict[str, Report]:
    return msgspec.toml.decode(Path(__file__).with_suffix(".toml").read_bytes(), type=dict[str, Report])


def names_of(case_id: str) -> list[str]:
    return [name for name, report in reports().items() if report.case == case_id]


def reported_cases() -> list[Case]:
    return [Case.from_id(report.case) for report in reports().values()]


def regressions() -> Iterator[Case]:
    """A named case for each reported or suspected fault."""
    return (case for case in reported_cases() if not case.problem.huge)
