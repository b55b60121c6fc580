"""Sums up a capture: how many calls were seen and judged, why the others were not, and which layers are wrong."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from sdpa_cases.captured import Line
from sdpa_harness.report.examples import some_modules
from sdpa_harness.report.sections import Item, Section

_MAX_LISTED = 20


class Counts:
    def __init__(self, lines: Iterable[Line]) -> None:
        self.seen = self.judged = self.failed = self.backwards = 0
        self.reasons, self.kernels = Counter[str](), Counter[str]()
        for line in lines:
            self.seen, self.judged = self.seen + line.calls, self.judged + line.judged
            self.failed, self.backwards = self.failed + line.failed, self.backwards + line.backwards
            self.reasons[line.unjudged] += line.calls - line.judged
            self.kernels[line.kernel] += line.calls

    def __str__(self) -> str:
        verdict = f", and {self.failed:,} {'is' if self.failed == 1 else 'are'} wrong" if self.failed else ""
        judged = f"{self.judged:,}{verdict or ', and none is wrong' * bool(self.judged)}"
        backwards = f"; backwards judged: {self.backwards:,}" if self.backwards else ""
        why = "; ".join(f"{calls:,} because {reason}" for reason, calls in (+self.reasons).most_common())
        unjudged = f"{self.seen - self.judged:,}" + (f" ({why})" if why else "")
        return f"calls seen: {self.seen:,}; judged: {judged}{backwards}; not judged: {unjudged}"


def by_layer(lines: Sequence[Line]) -> list[tuple[str, str, str, str]]:
    """Returns each layer with a wrong call: its name, its wrong and its judged calls, and its first finding."""
    first = {line.module: line.wrong[0] for line in reversed(lines) if line.wrong}
    layers = dict.fromkeys(line.module for line in lines if line.wrong)
    counts = {layer: Counts(line for line in lines if line.module == layer) for layer in layers}
    return [(layer, f"{each.failed:,}", f"{each.judged:,}", first[layer]) for layer, each in counts.items()]


def sections(lines: Sequence[Line], advice: Sequence[str]) -> list[Section]:
    """`advice` says how to replay the first wrong call."""
    cases, notes = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for line in lines:
        for found, text in ((cases, line.case), (notes, line.note)):
            if text:
                found[text].append(line.module)
    kernels = [(kernel, f"{calls:,}") for kernel, calls in (+Counts(lines).kernels).most_common()]
    wrong = [Item(f"in {line.module}: {line.case}", [*line.wrong, *advice]) for line in lines if line.wrong][:1]
    found_sections = [
        Section("Distinct calls", items=_items(cases)),
        Section("Kernels", ("kernel", "calls"), kernels),
        Section("Notes", items=_items(notes)),
        Section("Layers with wrong calls", ("layer", "wrong", "judged", "first finding"), by_layer(lines), urgent=True),
        Section("The first wrong call", items=wrong, urgent=True),
    ]
    return [section for section in found_sections if section.items or section.rows]


def _items(modules_of: dict[str, list[str]]) -> list[Item]:
    items = [Item(text, [some_modules(modules)] if any(modules) else []) for text, modules in modules_of.items()]
    more = len(items) - _MAX_LISTED
    return items[:_MAX_LISTED] + ([Item(f"and {more:,} more")] if more > 0 else [])
