import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from builders import make_result, make_run, review
from rendered import html_of, lines_in_view, outside_code, text_of
from sdpa_cases import grid
from sdpa_harness.report.comment import markdown
from sdpa_harness.report.escaping import cell, prose, without_paths
from sdpa_harness.results.records import FINDING_KINDS, Finding

pytest_plugins = ["builders"]

HOSTILE = "=cmd|' /C x'!A0 @me #12 :tada: $x$ <b>`a`</b> </details> [x](http://y.z) www.y.z ``` \x00\x1b\n# title"
CASES = grid(q_len=list(range(20, 40)), v_layout=["contiguous", "padded"])
PIECES = [*"*_`|\\<>[]()!#~-+=&$:@.,\"' \n", "a", "1", "GH-1", "www.a.bc", "http://a.bc", "a@b.cd", "&lt;", "<b>", "  "]


def leg(platform="cuda-sm90", broken=(), **rules):
    results = [
        make_result("fail" if backend in broken and case.layouts.v == "padded" else "pass", case.id, backend)
        for backend in ("efficient", "flash", "math")
        for case in CASES
    ]
    before = [make_result(case=each.case, backend=each.backend) for each in results]
    return review(make_run(*results, platform=platform, rules=rules), before)


def test_what_broke_comes_first_with_all_that_a_reviewer_needs():
    heading, cause, *rest = lines_in_view(markdown([leg(broken=["flash"])]))
    assert heading == "SDPA harness: FAILED"
    assert cause == (
        "flash: wrong output when K and V strides differ."
        " 20 checks on cuda-sm90 with torch 2.13.0+cpu, which passed in the baseline."
    )
    assert sum(line.startswith("sdpa-harness run --case ") for line in rest) == 1
    assert len(rest) <= 13


@pytest.mark.parametrize("legs", [1, 2, 12])
def test_three_lines_show_when_all_is_well(legs):
    text = markdown([leg(f"cuda-sm{number}") for number in range(legs)], link="https://a.b/1", commit="0123456789")
    assert len(lines_in_view(text)) == text.partition("</summary>")[0].count("\n") + 1 == 3
    assert text.startswith("# SDPA harness: OK\n")


@pytest.mark.parametrize("legs", [2, 6, 30])
def test_one_cause_in_a_matrix_is_said_once(legs):
    lines = lines_in_view(markdown([leg("cpu-x"), *(leg(f"cuda-sm{at}", ["flash"]) for at in range(1, legs))]))
    assert len(lines) <= 15
    assert [line.partition(". ")[2].split()[0] for line in lines if "wrong output" in line] == [str(20 * legs - 20)]
    if legs <= 6:
        rows = [" ".join(line.split()) for line in lines]
        assert "platform efficient flash math verdict" in rows
        assert "cuda-sm1, torch 2.13.0+cpu ok 20 FAILED ok FAILED" in rows
        assert "cpu-x, torch 2.13.0+cpu ok ok ok OK" in rows


@pytest.mark.parametrize("legs", [0, 1, 2])
def test_a_missing_run_makes_the_comment_incomplete(legs):
    lines = lines_in_view(markdown([leg()] * legs, gaps=["the leg rocm left no run"]))
    assert lines[0] == "SDPA harness: INCOMPLETE"
    assert "The leg rocm left no run" in lines


def test_a_matrix_says_why_a_run_has_no_verdict():
    lines = lines_in_view(markdown([leg(), leg("rocm-gfx942", required=["cudnn"])]))
    assert "rocm-gfx942, torch 2.13.0+cpu: the required backend cudnn executed nothing" in lines


def test_a_passing_comment_says_what_is_fixed_and_whether_the_teams_workaround_is_needed():
    run = make_run(make_result(), make_result(guard="mine:guard"))
    _, verdict, _ = lines_in_view(markdown([review(run, [make_result("fail")])]))
    assert "This fixes 1 check that failed in the baseline." in verdict
    assert verdict.endswith("The workaround mine:guard is not needed on cpu-test.")
    results = [make_result(backend="math"), make_result(backend="math", guard="mine:guard")]
    results += [make_result("fail", known="theirs"), make_result(guard="mine:guard")]
    _, verdict, _ = lines_in_view(markdown([review(run), review(make_run(*results, rules={"label": "rocm"}))]))
    assert verdict.endswith("is not needed on cpu-test, torch 2.13.0+cpu, and needed on rocm (cpu-test).")


def test_our_sentences_are_prose():
    text = markdown([leg(broken=["flash"])])
    assert [span for span in re.findall("<code>(.*?)</code>", html_of(text)) if " " in span] == []


def test_no_users_text_is_live():
    failure = make_result("error", backend=HOSTILE, guard=HOSTILE, log=HOSTILE, kernel=HOSTILE, fixed_by=(HOSTILE,))
    failure.findings = [Finding("exception", HOSTILE, frames=(HOSTILE,)), Finding(HOSTILE, HOSTILE, module=HOSTILE)]
    rules = {"label": HOSTILE, "base_changes": [HOSTILE]}
    run = make_run(failure, make_result("unsupported", reason=HOSTILE), platform=HOSTILE, rules=rules)
    run.header.suite = HOSTILE
    for text in (markdown([review(run)]), markdown([review(run)] * 2, gaps=[HOSTILE], commit=HOSTILE)):
        assert "@me" in text
        assert re.findall("@me|#12|:tada|[$]|<b>|<a |</details>|<h1>", outside_code(text)) == ["<h1>", "</details>"]


@settings(derandomize=True, database=None, max_examples=500, deadline=None)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join).filter(str.strip))
def test_any_text_is_rendered_as_it_was_written(text):
    for page in (f"- {prose(text)}", f"**{prose(text)}.**", f"| |\n| --- |\n| {cell(text)} |"):
        shown = text_of(html_of(page))
        assert "".join(shown.split()) == "".join(text.split()) + "." * page.startswith("**")
        assert not re.search("<(a|em|del|img|h.|ol|hr|blockquote)\\b|[@#$]|GH-1", outside_code(page))


def test_it_fits_a_comment_however_much_failed():
    def failure(number):
        result = make_result("error", backend=f"kernel{number}", rerun=f"command{number}")
        result.findings = [Finding("exception", "\N{SNOWMAN}" * 500)] * 5
        return result

    crowded = review(make_run(*map(failure, range(25))))
    for runs in (1, 6, 150):
        text = markdown([crowded] * runs)
        assert len(text.encode()) <= 65_000
        assert "command0" in lines_in_view(text)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ('File "/home/runner/work/a/a/kernel.py", line 3', 'File ".../kernel.py", line 3'),
        ("in {here}/src/kernel.py:3", "in src/kernel.py:3"),
        ("{here}/.venv/lib/python3.11/site-packages/torch/nn.py", "torch/nn.py"),
        ("{here}-other/kernel.py", ".../kernel.py"),
        ("cc -I/opt/cuda/include PATH=/a/b:/c/d file:///tmp/x.cu", "cc -I.../include PATH=.../b:.../d .../x.cu"),
        ("'/home/a person/x/kernel.py' and /home/a person", "'.../kernel.py' and ~"),
        ("https://github.com/a/b/issues/1, 1/2, a/b/c", "https://github.com/a/b/issues/1, 1/2, a/b/c"),
    ],
)
def test_paths_of_the_machine_are_left_out(text, shown, monkeypatch):
    monkeypatch.setenv("HOME", "/home/a person")
    assert without_paths(text.format(here=os.getcwd())) == shown


KERNEL = """
import ctypes, os, time
import torch


def attention(query, key, value):
    return helper()


def helper():
    {action}
"""


@pytest.mark.parametrize("folder", [".", "lib/site-packages"])
@pytest.mark.parametrize(
    "action",
    [
        "open(os.path.abspath('table.bin'))",
        "torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(2, 2)))(torch.ones(3))",
        "raise ValueError('a long message\\n' * 500)",
        "torch.nn.Sequential(torch.nn.Identity()).apply(lambda _: os.abort())",
        "time.sleep(60)",
    ],
    ids=["path", "in torch", "long", "crash", "hang"],
)
def test_the_users_frames_are_shown_and_no_path_of_the_runner(cli_here, tmp_path, monkeypatch, action, folder):
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    (tmp_path / folder / "theirs.py").write_text(KERNEL.format(action=action))
    monkeypatch.syspath_prepend(tmp_path / folder)
    (tmp_path / "known.toml").write_text("schema = 1")
    words = ["--backend=theirs:attention", "--case=fp32-b1-h1-lq4-lk4-d8", f"--known-issues={tmp_path}/known.toml"]
    assert cli_here("run", *words, f"--timeout={1 if 'sleep' in action else 60}", "--out=out").returncode == 1
    monkeypatch.chdir(tmp_path / "out")  # Another job may render the run.
    cli_here("report", ".", "--out=.")
    text = (tmp_path / "out/report.md").read_text()
    assert f"In theirs.py:11, in helper: {action}" in lines_in_view(text)
    assert "--known-issues known.toml" in text
    assert not re.search(rf"{re.escape(tmp_path.name)}|sdpa_harness/|site-packages", text)


def test_a_fault_of_two_backends_is_one_cause():
    _, cause, *rest = lines_in_view(markdown([leg(broken=["flash", "efficient"])]))
    assert cause.startswith("efficient and flash: wrong output when K and V strides differ. 40 checks")
    assert not any("wrong output" in line for line in rest)


def test_a_kernel_that_is_wrong_in_many_ways_still_takes_15_lines():
    results = [make_result("fail", case.id, kind=kind) for case, kind in zip(CASES, FINDING_KINDS, strict=False)]
    assert len(lines_in_view(markdown([review(make_run(*results))]))) <= 15
