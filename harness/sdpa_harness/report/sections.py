"""The parts of a report, apart from how the terminal or Markdown shows them."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Item:
    title: str
    lines: Sequence[str] = ()


@dataclass(frozen=True)
class Section:
    title: str
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    items: Sequence[Item] = ()
