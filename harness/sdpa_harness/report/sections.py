"""Defines the parts of a report, independent of whether the terminal, Markdown or HTML shows them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")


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
    urgent: bool = False  # An urgent section gets the most visible place, and is never folded away.
    on_first_screen: bool = False  # If set, the short summary shows the section's rows and the titles of its items.

    @property
    def height(self) -> int:
        return 2 + bool(self.rows) + len(self.rows) + sum(1 + len(item.lines) for item in self.items)


def printable(text: str) -> str:
    """Replaces control characters, so that a kernel's message cannot move the cursor or recolour the terminal."""
    return text if text.isprintable() else _CONTROL.sub(" ", text)
