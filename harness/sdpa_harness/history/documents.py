"""Gathers a history, and renders it for the terminal, as Markdown, and as one page that works offline."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence

from sdpa_harness.history import backends, guards
from sdpa_harness.history.faults import Entry, Heading, fault_entries
from sdpa_harness.history.table import table_of
from sdpa_harness.history.timelines import Timeline
from sdpa_harness.report.markdown import FILTERS
from sdpa_harness.report.page import PAGE_FILTERS
from sdpa_harness.report.sections import Item, Section, printable
from sdpa_harness.report.templates import render

_GREY = ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color")  # It suits a dark page too.
_STYLE = {**dict.fromkeys(_GREY, "#7d8590"), "text.parse_math": False, "font.size": 9, "svg.fonttype": "none"}


class History:
    def __init__(self, timelines: Sequence[Timeline]) -> None:
        self.timelines, self.matrices, self.largest_shares = timelines, [], []
        entries, needs = list[Entry](), []
        for timeline in timelines:  # Only one is in memory at a time.
            table = table_of(timeline.runs, ["case", "backend", "guard", "status", "ratio", "failure"])
            table["check"] = table.groupby(["case", "backend", "guard"], observed=True, dropna=False).ngroup()
            plain = table[table["guard"].isna()]
            entries += [
                *fault_entries(timeline, table),
                *backends.losses(timeline, plain),
                *backends.drifts(timeline, plain),
            ]
            needs.append(dict(guards.needs(timeline, table)))
            self.matrices.append(backends.matrix(timeline, plain))
            self.largest_shares.append(backends.largest_shares(timeline, plain))
        entries += guards.guard_entries(timelines, needs)
        self.topics = {each: own for each in Heading if (own := [entry for entry in entries if entry.heading is each])}
        counts = [
            f"{len(own):,} {each.value.lower()}" for each, own in self.topics.items() if each is not Heading.GUARDS
        ]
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
        return render(f"{name}.jinja", FILTERS | PAGE_FILTERS, history=self, plot=_plot)


def _plot(names: Sequence[str], series: Mapping[str, Sequence[float]]) -> str:
    """Returns an SVG of shares of the budget, as a data URL. In an img element, nothing in it can run."""
    from matplotlib import figure, style, ticker

    with style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text, with its own fonts.
        drawing = figure.Figure(figsize=(3.8, 2.3 + 0.1 * len(series)), layout="constrained")
        axes = drawing.subplots(subplot_kw={"ylim": (0, 1.05), "ylabel": "error budget used"})
        lines = [axes.plot(shares, marker="o", markersize=3)[0] for shares in series.values()]
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        ticks = sorted({round(tick * (len(names) - 1) / 3) for tick in range(4)})
        axes.set_xticks(
            ticks, [printable(names[tick][-24:]) for tick in ticks], rotation=20, horizontalalignment="right"
        )
        drawing.legend(
            lines, [printable(name[-24:]) for name in series], loc="outside upper center", ncols=2, frameon=False
        )
        drawing.savefig(svg := io.BytesIO(), format="svg", transparent=True, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
