"""Holds the docs against the source: their figures, the rows of their tables, their commands and their links."""

import configparser
import functools
import inspect
import re
import runpy
import shlex
from typing import get_args

import msgspec
import pytest
import typer.main
from markdown_it import MarkdownIt

from folders import ROOT
from sdpa_cases import Case
from sdpa_cases.axes import AXES
from sdpa_cases.layouts import layout_names
from sdpa_cases.suites import SUITES
from sdpa_harness import cli, packed, supports
from sdpa_harness.backends.loading import BUILT_IN as BACKENDS
from sdpa_harness.guards import BUILT_IN as GUARDS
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


def fields(record):
    return {each.name for each in msgspec.structs.fields(record)}


def tox_environments():
    (file := configparser.ConfigParser()).read(ROOT / "tox.ini")
    return {name for section in file for name in re.findall(r"[\w-]+", section.partition("testenv:")[2])}


def test_the_derived_figures_are_up_to_date():
    stale = runpy.run_path(str(ROOT / "docs/generate.py"))["stale_pages"]()
    assert not stale, f"run `python docs/generate.py`, and commit {' and '.join(stale)}"


# Each of these gives the names that the tables at some places must list, no more and no fewer.
LISTS = {
    "running.md#commands": lambda: cli._COMMANDS,
    "running.md#options": lambda: options("run"),
    "running.md#statuses": lambda: get_args(records.Status),
    "extending.md#tox": tox_environments,
    "capture.md#options": lambda: options("capture"),
    "suites.md#suites": lambda: SUITES,
    "guards.md#guards": lambda: GUARDS,
    "reports.md#changes": lambda: (change.value for change in Change),
    "gpus.md#stages": lambda: runpy.run_path(str(ROOT / ".ci/gpu_stages.py"))["STAGES"],
    "cases.md#axes-and-ids libraries.md#features decode.md#cases": lambda: (*AXES, "after"),
    "cases.md#layouts": lambda: layout_names("v"),
    "cases.md#masks": lambda: choices("mask"),
    "cases.md#values": lambda: choices("values"),
    "cases.md#invalid-calls": lambda: choices("invalid"),
    "models.md#models": lambda: choices("model"),
    "own-kernel.md#declining-a-call": lambda: inspect.signature(supports).parameters,
    "decode.md#declarations": lambda: inspect.signature(packed).parameters,
    "baselines.md#known-issues": lambda: fields(KnownIssue),
    "formats.md#the-header": lambda: fields(records.RunHeader),
    "formats.md#a-check": lambda: fields(records.Result),
    "formats.md#a-finding": lambda: fields(records.Finding),
    "verdict.md#findings verdict.md#invariants verdict.md#dropout verdict.md#failures-that-depend-on-an-earlier-call "
    "verdict.md#state verdict.md#promises decode.md#replay": lambda: records.FINDING_KINDS,
    "verdict.md#determinism-and-batch-invariance": lambda: choices("same_bits"),
    "running.md#backends libraries.md#onnx-xla-and-compiled-attention decode.md#backends flash-attn.md#backends "
    "pallas.md#backends": lambda: BACKENDS,
}


@pytest.mark.parametrize("places", LISTS)
def test_a_table_has_a_row_for_each_thing_in_the_source(places):
    assert listed(*places.split()) == set(LISTS[places]())


def test_each_known_issue_has_a_row():
    places = ["aotriton.md#faults-found", "pallas.md#faults", "registries.md#faults"]
    places += [f"upstream-faults.md#{part}" for part in ("cpu", "cuda", "rocm", "other-libraries")]
    names = listed(*places) | {f"flash-attn-{name}" for name in listed("flash-attn.md#faults")}
    assert names == {issue.id for issue in load_known_issues()}


@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/upstream-reports/*.md")), ids=lambda path: path.stem)
def test_a_report_for_upstream_holds_the_reproduction_that_is_tested(path):
    issues = {issue.id: issue for issue in load_known_issues()}
    assert f"```python\n{issues[path.stem].reproduction}```" in path.read_text("utf-8")


def test_the_layouts_have_the_strides_in_their_table():
    needs = {"stray": {"batch": 1}, "expanded": {"v_repeats": "h"}}
    for first, _, strides in rows_at("cases.md#layouts"):
        for name in names_in(first):
            case = Case.of(heads=4, q_len=12, v_layout=name, **needs.get(name, {}))
            assert strides.partition(" with")[0] == ", ".join(map(str, case.placements()["v"].strides)), name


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


def test_the_index_lists_every_page():
    rows = " ".join(row[0] for rows in tables("docs/README.md").values() for row in rows)
    assert [page.name for page in ROOT.glob("docs/*.md") if f"({page.name})" not in rows] == ["README.md"]
