"""Defines the parts of a report, independent of whether the terminal, Markdown or HTML shows them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

_ROWS_PER_ITEM = 4  # A table is shortened later than a list, since its rows are the backends that ran.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")


class Quoting(str):
    """A line that ends in someone else's text, such as an error's message. Markdown sets that off as a whole."""

    ours: str
    theirs: str

    @classmethod
    def of(cls, ours: str, theirs: str) -> "Quoting":
        line = cls(ours + theirs)
        line.ours, line.theirs = ours, theirs
        return line


@dataclass(frozen=True)
class Item:
    title: str
    lines: Sequence[str] = ()
    remark: str = ""  # This follows the title, with less emphasis.
    is_minor: bool = False  # A comment shows only the title of such an item.


@dataclass(frozen=True)
class Section:
    title: str
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    items: Sequence[Item] = ()
    urgent: bool = False  # An urgent section comes first.
    on_first_screen: bool = False  # If set, the short summary shows the section's rows and the titles of its items.

    @property
    def height(self) -> int:
        return 2 + bool(self.rows) + len(self.rows) + sum(1 + len(item.lines) for item in self.items)


def shorten(section: Section, most: int, examples: int = 0, lines: int = 40) -> Section:
    """Keeps `most` items. The first `examples` keep `lines` lines each, always with the last: the rerun command."""
    items = [replace(item, lines=[]) for item in section.items]
    for at, item in enumerate(section.items[:examples]):
        items[at] = replace(item, lines=[*item.lines[:-1][: lines - 1], *item.lines[-1:]])
    items = first_items(items, most)
    most_rows = max(2, _ROWS_PER_ITEM * most)
    if len(section.rows) <= most_rows + 1:  # One more row needs no more room than saying that it is left out.
        return replace(section, items=items)
    left_out = Item(f"and {len(section.rows) - most_rows:,} more rows")
    return replace(section, rows=section.rows[:most_rows], items=[left_out, *items])


def first_items(items: list[Item], most: int) -> list[Item]:
    return items if len(items) <= most + 1 else [*items[:most], Item(f"and {len(items) - most:,} more")]


def printable(text: str) -> str:
    """Replaces control characters, so that a kernel's message cannot move the cursor or recolour the terminal."""
    return text if text.isprintable() else _CONTROL.sub(" ", text)
