"""The parts of a report, apart from how the terminal or Markdown shows them."""

from collections.abc import Sequence
from dataclasses import dataclass

from sdpa_harness.results.records import Result


@dataclass(frozen=True)
class Item:
    title: str
    lines: Sequence[str] = ()
    example: Result | None = None


@dataclass(frozen=True)
class Section:
    title: str
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    items: Sequence[Item] = ()
    urgent: bool = False  # it comes first, and is never folded away
