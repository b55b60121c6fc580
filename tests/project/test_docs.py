"""Holds the docs against the source: their figures, the rows of their tables, their commands and their links."""

import functools
import re
import runpy
import shlex
from typing import get_args

import msgspec
import pytest
import typer.main
from markdown_it import MarkdownIt

from folders import ROOT
from sdpa_cases.axes import AXES
from sdpa_cases.layouts import layout_names
from sdpa_cases.suites import SUITES
from sdpa_harness import cli
from sdpa_harness.results import records
from sdpa_harness.results.judge import Change
from sdpa_harness.results.known_issues import KnownIssue, load_known_issues

PAGES = ["README.md", "tests/stand_in_gpu/README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]


def text_of(page):
    return (ROOT / page).read_text("utf-8")


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse(text_of(page))


def anchor(heading):
    """Returns the name that GitHub gives a heading."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@functools.cache
def tables(page):
    """Returns the rows under each heading, without the tables' own first rows. A row is a list of its cells' text."""
    sections, rows, in_body = {}, [], False
    for token, following in zip(tokens(page), tokens(page)[1:], strict=False):
        in_body = token.type == "tbody_open" or (in_body and token.type != "tbody_close")
        if token.type == "heading_open":
            rows = sections.setdefault(anchor(following.content), [])
        elif in_body and token.type == "tr_open":
            rows.append([])
        elif token.type == "td_open":
            rows[-1].append(following.content)
    return sections


def rows_at(place):
    page, _, heading = place.partition("#")
    return tables(f"docs/{page}")[heading]


def names_in(text):
    """Returns the first word of each piece of code, such as `--suite` of `--suite NAME`."""
    return re.findall(r"`([^` ]+)[^`]*`", text)


def listed(*places):
    """Returns the names in the first column of the tables at these places."""
    return {name for place in places for row in rows_at(place) for name in names_in(row[0])}


def command(*words):
    found = typer.main.get_command(cli._app(words))
    for word in words:
        found = getattr(found, "commands", {}).get(word, found)
    return found


def options(*words):
    return {name for parameter in command(*words).params for name in parameter.opts if name.startswith("--")}


def choices(axis):
    return {*AXES[axis].choices, *AXES[axis].from_capture} - {"none"}


def test_the_derived_figures_are_up_to_date():
    stale = runpy.run_path(str(ROOT / "docs/generate.py"))["stale_pages"]()
    assert not stale, f"run `python docs/generate.py`, and commit {' and '.join(stale)}"


# Each of these gives the names that the tables at some places must list, no more and no fewer.
LISTS = {
    "cases.md#suites": lambda: SUITES,
    "cases.md#axes": lambda: (*AXES, "after"),
    "cases.md#layouts": lambda: layout_names("v"),
    "cases.md#masks": lambda: choices("mask"),
    "cases.md#values": lambda: choices("values"),
    "reports.md#changes": lambda: (change.value for change in Change),
    "verdict.md#statuses": lambda: get_args(records.Status),
    "verdict.md#known-issues": lambda: (each.name for each in msgspec.structs.fields(KnownIssue)),
    "verdict.md#findings verdict.md#invariants verdict.md#determinism": lambda: records.FINDING_KINDS,
}


@pytest.mark.parametrize("places", LISTS)
def test_a_table_has_a_row_for_each_thing_in_the_source(places):
    assert listed(*places.split()) == set(LISTS[places]())


def test_the_faults_that_the_manual_names_are_known_issues():
    examples = {name for row in rows_at("upstream-faults.md#other-libraries") for name in names_in(row[2])}
    named = listed(*(f"upstream-faults.md#{part}" for part in ("cpu", "cuda", "rocm"))) | examples
    assert named <= {issue.id for issue in load_known_issues()}


def test_the_manual_is_short():
    pages = [page for page in PAGES if page.startswith("docs/")]
    assert len(pages) <= 16
    assert sum(len(text_of(page).split()) for page in pages) <= 22_000


@pytest.mark.parametrize("path", sorted(ROOT.glob("upstream-reports/*.md")), ids=lambda path: path.stem)
def test_a_report_for_upstream_holds_the_reproduction_that_is_tested(path):
    issues = {issue.id: issue for issue in load_known_issues()}
    assert f"```python\n{issues[path.stem].reproduction}```" in path.read_text("utf-8")


@pytest.mark.parametrize("page", PAGES)
def test_each_command_has_the_options_that_a_page_gives_it(page):
    pieces = (piece for token in tokens(page) for piece in (token, *(token.children or ())))
    code = "\n".join(each.content for each in pieces if each.type == "code_inline" or each.info == "sh")
    for line in re.findall(r"\bsdpa-harness (\w.*)", code.replace("\\\n", "")):
        words = shlex.split(line.partition(" -- ")[0], comments=True)
        assert words[0] in cli._COMMANDS, line
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= options(*words[:2]), line


def links(page):
    pieces = (piece for token in tokens(page) for piece in token.children or ())
    targets = (piece.attrs.get("href") or piece.attrs.get("src") for piece in pieces)
    return [target for target in targets if target and "://" not in target]


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_somewhere(page):
    for link in links(page):
        name, _, heading = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), link
        assert not heading or heading in tables(target), link


def test_the_readme_lists_every_page():
    rows = " ".join(row[0] for row in tables("README.md")["the-manual"])
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in rows] == []
