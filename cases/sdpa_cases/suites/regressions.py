"""Loads the suite `regressions`, and finds a reported fault's case by its name."""

import difflib
import functools
from collections.abc import Iterator
from pathlib import Path

import msgspec

from sdpa_cases.case import Case
from sdpa_cases.errors import CaseError


class Report(msgspec.Struct, forbid_unknown_fields=True):
    """A fault that was reported or is suspected, with the id of a case that would expose it."""

    fault: str
    case: str
    link: str | None = None
    also: tuple[str, ...] = ()  # `case` has replaced these ids, which stay because baselines hold them.


@functools.cache
def reports() -> dict[str, Report]:
    return msgspec.toml.decode(Path(__file__).with_suffix(".toml").read_bytes(), type=dict[str, Report])


def names_of(case_id: str) -> list[str]:
    return [name for name, report in reports().items() if case_id in (report.case, *report.also)]


def find_case(name_or_id: str) -> Case:
    if name_or_id in reports():
        return Case.from_id(reports()[name_or_id].case)
    if "-lq" not in name_or_id and (similar := difflib.get_close_matches(name_or_id, reports(), cutoff=0.8)):
        raise CaseError(f"no case is named {name_or_id!r}; there are {', '.join(similar)}")
    return Case.from_id(name_or_id)


def reported_cases() -> list[Case]:
    return [Case.from_id(case_id) for report in reports().values() for case_id in (report.case, *report.also)]


def regressions() -> Iterator[Case]:
    """A named case for each reported or suspected fault."""
    return (case for case in reported_cases() if not case.problem.huge)
