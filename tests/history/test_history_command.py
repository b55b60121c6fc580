import shutil

import pytest
from markdown_it import MarkdownIt
from nights import case, history_of, night, nights

from builders import make_result
from sdpa_harness.results.records import Finding

pytest_plugins = ["builders"]

HOSTILE = "</style><img src=x onerror=\"document.title='owned'\">`$\\x$ 夜\x1b[2J"
# It runs each command, and then names the large libraries that they have imported.
WATCHED = """
import sys
import sdpa_harness.pytest_plugin
from sdpa_harness.cli import main

for command in sys.argv[1:]:
    sys.argv = ["sdpa-harness", *command.split()]
    try:
        main()
    except SystemExit as stopped:
        assert not stopped.code, command
    print("imported:", *sorted({"torch", "pandas", "pyarrow"} & set(sys.modules)))
"""


def test_the_terminal_is_short_and_the_files_have_the_rest(cli_here, tmp_path):
    (folder := tmp_path / "nights").mkdir()
    done = cli_here("history", nights(folder, *("o" * at + "x" * (12 - at) for at in range(1, 12))), "--out", "out")
    lines = done.stdout.splitlines()
    assert (done.returncode, lines[0]) == (0, "Causes: 11 broke, and still broken.")
    assert len(lines) <= 40
    assert lines[5] == "     last good n10, first bad n11"
    assert "first bad n1\n" not in done.stdout
    assert "first bad n1`" in (tmp_path / "out/history.md").read_text()

    done = cli_here("history", "absent", "--out", "out")
    assert (done.returncode, done.stderr) == (2, "sdpa-harness: absent: No such file or directory\n")
    assert list((tmp_path / "out").iterdir()) == []


def test_only_history_imports_pandas_and_no_command_on_stored_runs_imports_torch(program, cold_start, tmp_path):
    night(tmp_path, 0, make_result())
    (tmp_path / "watched.py").write_text(WATCHED)
    light = ["run --help", "history --help", "list cases", "list known-issues", "compare run-0 run-0 --out out"]
    done = program("watched", *light, "history run-0")
    imported = [line for line in done.stdout.splitlines() if line.startswith("imported:")]
    assert imported == ["imported:"] * len(light) + ["imported: pandas pyarrow"], done.stderr


@pytest.fixture(scope="module")
def hostile_history(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nights")
    for number in range(8):
        failure = make_result("error", backend=HOSTILE)
        failure.findings = [Finding("exception", HOSTILE)]
        results = [failure if number > 3 else make_result(backend=HOSTILE), make_result(backend=HOSTILE, guard=HOSTILE)]
        results.append(make_result(case=case(0), backend=HOSTILE, ratio=0.1 * (number + 1)))
        night(folder, number, *results, platform=HOSTILE, header={"label": f"{number}{HOSTILE}", "suite": HOSTILE})
    return history_of(folder)


def test_users_text_stays_text_in_markdown(hostile_history):
    tokens = MarkdownIt().enable("table").parse(hostile_history.document("history.md"))
    holders = [each for token in tokens for each in token.children or [token] if "owned" in each.content]
    assert {each.type for each in holders} == {"code_inline"}


@pytest.mark.slow
def test_the_page_works_offline_on_a_dark_phone(hostile_history, tmp_path):
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    (file := tmp_path / "history.html").write_text(hostile_history.document("history.html"))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(offline=True, color_scheme="dark", viewport={"width": 360, "height": 740})
        trouble = []
        tab.on("request", lambda request: request.url == file.as_uri() or trouble.append(request.url))
        tab.on("console", lambda message: trouble.append(message.text))
        tab.goto(file.as_uri())
        for summary in tab.locator("summary").all():
            summary.press("Enter")
        assert "sdpa-harness run --case" in tab.locator("pre").first.inner_text()
        cells = tab.locator(".strip").first.locator("span")
        assert cells.evaluate_all("all => all.map(each => each.className)") == ["good"] * 4 + ["bad"] * 4
        assert tab.get_by_text("80%", exact=True).count() == 1
        assert HOSTILE in tab.locator("h3").first.text_content()
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360
        assert tab.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 22, 28)"
        assert (tab.title(), trouble) == ("SDPA harness: history", [])
