"""Defines the parts of a report, apart from how the terminal or Markdown shows them."""

import re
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
    urgent: bool = False  # An urgent section gets the most visible place, and is never folded away.


def printable(text: str) -> str:
    """Replaces control characters, so that a kernel's message cannot move the cursor or recolour the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]", " ", text)
