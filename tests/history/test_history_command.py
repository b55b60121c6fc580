import shutil

import pytest
from markdown_it import MarkdownIt
from nights import case, history_of, night, nights

from builders import make_result
from sdpa_harness.results.records import Finding

pytest_plugins = ["builders"]

HOSTILE = "</style><img src=x onerror=\"document.title='owned'\">`$\\x$ 夜\x1b[2J"
JOB = "https://ci.example.org/jobs"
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
    assert "first bad n1\n" in (tmp_path / "out/history.md").read_text()

    done = cli_here("history", "absent", "--out", "out")
    assert (done.returncode, done.stderr) == (2, "sdpa-harness: absent: No such file or directory\n")
    assert list((tmp_path / "out").iterdir()) == []


def test_a_link_to_a_report_starts_at_the_pages_folder(cli_here, tmp_path):
    (night(tmp_path, 0, make_result()) / "report.html").touch()
    cli_here("history", "run-0", "--out", "site/history")
    assert 'href="../../run-0/report.html"' in (tmp_path / "site/history/history.html").read_text()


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
        header = {"label": f"{number}{HOSTILE}", "suite": HOSTILE, "job_url": f"{JOB}/) {HOSTILE}"}
        night(folder, number, *results, platform=HOSTILE, header=header)
    return history_of(folder)


def test_users_text_stays_text_in_markdown(hostile_history):
    tokens = MarkdownIt().enable("table").parse(hostile_history.document("history.md"))
    holders = [each for token in tokens for each in token.children or [token] if "owned" in each.content]
    assert {each.type for each in holders} == {"code_inline"}


def test_markdown_links_each_night_that_it_names_to_its_job(tmp_path):
    # These labels are also words of the sentences that name them.
    for number, (label, status) in enumerate([("good", "pass"), ("bad", "fail"), ("first", "pass")]):
        header = {"label": label, "job_url": f"{JOB}/{label}" if number else "javascript:void(0)"}
        run = night(tmp_path, number, make_result(status), make_result(guard="mine:guard"), header=header)
        (run / "report.html").touch()
    markdown = history_of(tmp_path).document("history.md")
    html = MarkdownIt().render(markdown)
    bad, first = (f'<a href="{JOB}/{label}"><code>{label}</code></a>' for label in ("bad", "first"))
    assert f"last bad {bad}, first good {first}" in html
    assert f"not needed since {first}" in html
    assert "javascript" not in markdown


@pytest.fixture
def show(tmp_path):
    """Opens a history's page on a dark phone. It may load only this test's files, and may log no error."""
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(offline=True, color_scheme="dark", viewport={"width": 360, "height": 740})
        tab.context.grant_permissions(["clipboard-read", "clipboard-write"])
        trouble = []
        tab.on("request", lambda request: request.url.startswith(tmp_path.as_uri()) or trouble.append(request.url))
        tab.on("console", lambda message: trouble.append(message.text))
        tab.on("pageerror", lambda error: trouble.append(error))

        def opened(history):
            (file := tmp_path / "out/history.html").parent.mkdir()
            file.write_text(history.document(file))
            tab.goto(file.as_uri())
            return tab

        yield opened
        assert trouble == []


@pytest.mark.slow
def test_the_page_works_offline_on_a_dark_phone(show, hostile_history):
    tab = show(hostile_history)
    for summary in tab.locator("summary").all():
        summary.press("Enter")
    cells = tab.locator(".strip").first.locator("a")
    assert cells.evaluate_all("all => all.map(each => each.className)") == ["good"] * 4 + ["bad"] * 4
    assert tab.get_by_text("80%", exact=True).count() == 1
    assert HOSTILE in tab.locator("h3").first.text_content()
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    assert tab.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 22, 28)"
    assert (tab.title(), tab.locator("img").count()) == ("SDPA harness: history", 0)


@pytest.mark.slow
def test_the_page_links_each_night_to_its_report_or_else_its_job(show, tmp_path):
    folder = tmp_path / "runs #1?"
    for number, url in enumerate(["javascript:void(0)", f"{JOB}/1", f"{JOB}/2"]):
        run = night(folder, number, make_result("fail" if number == 2 else "pass"), header={"job_url": url})
    (run / "report.html").write_text("<title>the last night</title>")
    history_of(folder)  # The page is then made from the cached runs.
    tab = show(history_of(folder))
    report = "../runs%20%231%3F/run-2/report.html"
    for place in (".strip", "body"):
        links = tab.locator(f"{place} a").evaluate_all(
            "all => all.map(each => [(each.title || each.text).slice(0, 2), each.getAttribute('href')])"
        )
        assert set(map(tuple, links)) == {("n0", None), ("n1", f"{JOB}/1"), ("n2", report)}
    tab.locator("p", has_text="first bad").get_by_role("link", name="n2").click()
    assert tab.title() == "the last night"


@pytest.mark.slow
def test_the_page_copies_each_command_and_says_how_many_checks_ran(show, tmp_path):
    tab = show(history_of(nights(tmp_path, "ooox", "o.ox", "oddd")))
    assert tab.locator(".strip .good").nth(1).get_attribute("title") == "n1: 1 of 2 checks ran, 0 failed"
    copied = []
    for button in tab.get_by_role("button").all():
        button.click()
        button.get_by_text("Copied").wait_for()
        copied.append(tab.evaluate("navigator.clipboard.readText()"))
    assert copied == [f"sdpa-harness run --case {case(at)} --backend cpu --guard none --device cpu" for at in (0, 2)]
