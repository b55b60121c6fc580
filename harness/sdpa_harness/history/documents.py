"""Gathers a history, and renders it for the terminal, as Markdown, and as one page that works offline."""

from collections.abc import Sequence

from sdpa_harness.history import backends, guards
from sdpa_harness.history.faults import Entry, Heading, fault_entries
from sdpa_harness.history.table import table_of
from sdpa_harness.history.timelines import Timeline
from sdpa_harness.report.markdown import FILTERS
from sdpa_harness.report.page import PAGE_FILTERS
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.report.templates import render


class History:
    def __init__(self, timelines: Sequence[Timeline]) -> None:
        self.timelines, self.matrices = timelines, []
        entries, needs = list[Entry](), {}
        for timeline in timelines:  # Only one is in memory at a time.
            table = table_of(timeline.runs, ["case", "backend", "guard", "status", "ratio", "failure"])
            table["check"] = table.groupby(["case", "backend", "guard"], observed=True, dropna=False).ngroup()
            plain = table[table["guard"].isna()]
            entries += fault_entries(timeline, table)
            entries += [*backends.losses(timeline, plain), *backends.drifts(timeline, plain)]
            if timeline.is_still_run:
                needs[timeline.title] = guards.needs(timeline, table)
            self.matrices.append(backends.matrix(timeline, plain))
        entries += guards.guard_entries(needs)
        self.topics = {each: own for each in Heading if (own := [entry for entry in entries if entry.heading is each])}
        counts = [f"{len(own):,} {key.value.lower()}" for key, own in self.topics.items() if key is not Heading.GUARDS]
        self.headline = f"Causes: {'; '.join(counts)}." if counts else "No check failed."

    def sections(self, most: int | None = None) -> list[Section]:
        """Each has at most so many entries. The advice on guards is never cut."""
        sections = []
        for heading, entries in self.topics.items():
            shown = entries[: None if heading is Heading.GUARDS else most]
            rest = [Item(f"and {len(entries) - len(shown):,} more")] if len(shown) < len(entries) else []
            sections.append(Section(heading.value, items=[*(Item(each.title, each.lines) for each in shown), *rest]))
        return sections

    def document(self, name: str) -> str:
        return render(f"{name}.jinja", FILTERS | PAGE_FILTERS, history=self)
