"""Writes into the docs the figures that follow from the source: `python docs/generate.py`, in a checkout.

Measured figures are not among them, since only a run can renew those.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / root) for root in ("harness", "cases")]  # Another release may be installed.

from sdpa_cases import Case, suite  # noqa: E402
from sdpa_cases.generate.factors import row_of  # noqa: E402
from sdpa_cases.suites import SUITES  # noqa: E402
from sdpa_harness.report.coverage import coverage_of_suite  # noqa: E402
from sdpa_harness.results.known_issues import load_known_issues  # noqa: E402

# This is a page, a pattern that matches once in it, and the value of each of the pattern's groups.
Figure = tuple[str, str, list[int]]
NUMBER = r"(\d+(?:,\d{3})*)"
NEWEST_TORCH = "2.14.1"


def row(name: str, *cells: str) -> str:
    """Returns a pattern for the start of a table's row."""
    return r"^\| " + r" \| ".join([f"`{re.escape(name)}`", *cells])


def suite_figures() -> Iterator[Figure]:
    suites = {name: suite(name) for name in SUITES}
    for name, cases in suites.items():
        yield "docs/suites.md", row(name, NUMBER), [len(cases)]
    yield "docs/suites.md", f"span {NUMBER} factors", [len(row_of(Case.of()))]
    for each in coverage_of_suite(suites["pr"]):
        tuples = [each.space.count(each.space.uncovered([], strength)) for strength in (2, 3)]
        yield "docs/suites.md", row(each.backend, NUMBER, NUMBER, NUMBER), [len(each.executed), *tuples]


def known_issue_figures() -> Iterator[Figure]:
    """The tests hold the tables of upstream-faults.md against the known issues, so its sections can sort them."""
    parts = re.split(r"^## (.*)$", (ROOT / "docs/upstream-faults.md").read_text("utf-8"), flags=re.MULTILINE)
    issues = {
        heading: [issue for issue in load_known_issues() if f"`{issue.id}`" in text]
        for heading, text in zip(parts[1::2], parts[2::2], strict=True)
    }
    remaining = [issue for issue in issues["CPU"] if NEWEST_TORCH in SpecifierSet(issue.torch)]
    yield "README.md", rf"\[{NUMBER} faults\]", [len(issues["CPU"])]
    yield "README.md", rf"{NUMBER} of them still in {NEWEST_TORCH}", [len(remaining)]
    yield "README.md", rf"{NUMBER} in ONNX", [len(issues["Other libraries"])]
    yield (
        "README.md",
        rf"explain {NUMBER} on CUDA and {NUMBER} on ROCm",
        [len(issues[name]) for name in ("CUDA", "ROCm")],
    )


def filled(text: str, pattern: str, values: list[int]) -> str:
    # A paragraph may be wrapped at any space.
    matches = list(re.finditer(pattern.replace(" ", r"\s+"), text, re.MULTILINE))
    if len(matches) != 1:
        raise LookupError(f"{pattern} matches {len(matches)} times; fix the page, or the pattern in docs/generate.py")
    for group, value in reversed(list(enumerate(values, start=1))):
        text = f"{text[: matches[0].start(group)]}{value:,}{text[matches[0].end(group) :]}"
    return text


def stale_pages() -> dict[str, str]:
    """Returns the right text of each page that is out of date."""
    pages: dict[str, str] = {}
    for page, pattern, values in (*suite_figures(), *known_issue_figures()):
        pages[page] = filled(pages.get(page) or (ROOT / page).read_text("utf-8"), pattern, values)
    return {page: text for page, text in pages.items() if text != (ROOT / page).read_text("utf-8")}


if __name__ == "__main__":
    for page, text in stale_pages().items():
        (ROOT / page).write_text(text, "utf-8")
        print(f"rewrote {page}")
