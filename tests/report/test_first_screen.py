import io

import pytest

from builders import judge, make_result, make_run, review
from sdpa_cases import Case
from sdpa_harness.report.briefing import MAX_LINES, Briefing
from sdpa_harness.report.formats import markdown
from sdpa_harness.report.guards import guards_section
from sdpa_harness.report.terminal import plain_console, print_summary
from sdpa_harness.results.guard_verdicts import guard_verdicts
from sdpa_harness.results.records import FINDING_KINDS, Cost
from sdpa_harness.results.runs import read_run

pytest_plugins = ["builders"]

A, B, C = (Case.of(q_len=rows).id for rows in (3, 4, 5))


def screen(run):
    text = io.StringIO()
    print_summary(Briefing([review(run)]).first_screen(), plain_console(text))
    return text.getvalue()


@pytest.mark.parametrize(("backends", "kinds"), [(1, 1), (1, 30), (4, 3), (30, 30)])
def test_it_fits_one_screen_and_keeps_its_order_however_much_is_wrong(backends, kinds):
    results = [
        make_result("fail", Case.of(seed=seed).id, f"kernel{number}", kind=kind, rerun="again")
        for number in range(backends)
        for seed, kind in enumerate(FINDING_KINDS[:kinds])
    ]
    results += [make_result("unsupported", C, f"kernel{number}", reason="no") for number in range(backends)]
    run = make_run(*results)
    assert len(screen(run).splitlines()) <= MAX_LINES
    for text in (screen(run), markdown([review(run)])):
        places = [text.index(each) for each in (": wrong output", "again", "uite smoke", "No GPU kernel ran")]
        assert places == sorted(places)


@pytest.mark.parametrize(("platform", "is_said"), [("cuda-sm90", False), ("cuda-sm90-stand-in", True), ("cpu-x", True)])
def test_it_says_when_no_gpu_kernel_ran(platform, is_said):
    assert ("No GPU kernel ran" in screen(make_run(make_result(), platform=platform))) == is_said


def test_less_severe_findings_are_told_from_wrong_numbers_and_come_after_them():
    text = screen(make_run(*(make_result("fail", case, kind="nan_lost") for case in (A, B)), make_result("fail", C)))
    header, row = (line.split() for line in text.splitlines() if line.startswith((" backend", " cpu  ")))
    assert (header[1:6], row[1:5]) == (["pass", "less", "severe", "known", "fail"], ["0", "2", "0", "1"])
    assert text.index("wrong output: 1 check") < text.index("NaN in an input is lost: 2 checks (a lesser fault")


def test_the_table_counts_a_regression_that_is_no_failure():
    table, untested = review(make_run(make_result("unsupported")), [make_result()]).sections[1:3]
    assert (table.columns[-1], table.rows[0][-1]) == ("fail the job", "1")
    assert untested.items[-1].title == "cpu did not execute 1 of 1 checks"


def test_of_many_guards_only_those_that_act_get_a_line():
    guards = ["cast-mask", "repeat-kv", "contiguous-qkv"]
    results = [make_result("fail", A), make_result("pass", A, guard="cast-mask"), make_result("pass", B)]
    text = screen(make_run(*results, *(make_result("pass", B, guard=each) for each in guards[1:]), guards=guards))
    assert "cast-mask is needed on cpu: it fixes 1 check and breaks 0" in text
    assert "no effect on cpu-test: repeat-kv, contiguous-qkv\n the advice holds for cpu-test alone" in text


@pytest.mark.parametrize(
    ("platform", "guards", "is_said"),
    [("cpu-test", 3, False), ("cuda-sm90", 3, False), ("rocm-gfx942", 3, True), ("cpu-test", 1, True)],
)
def test_rocm_is_mentioned_only_on_rocm_or_to_one_who_chose_its_guard(platform, guards, is_said):
    names = ["contiguous-qkv", "repeat-kv", "cast-mask"][:guards]
    run = make_run(
        *(make_result(guard=each, kernel="math") for each in (None, *names)), guards=names, platform=platform
    )
    run.header.unavailable = {"other": "needs a CUDA or ROCm device, and the device is this"}
    assert ["ROCm" in text for text in (screen(run), markdown([review(run)]))] == [is_said] * 2


@pytest.mark.parametrize(
    ("guard", "failure", "unaltered", "word"),
    [
        ("repeat-kv", {}, "pass", "ineffective"),
        ("repeat-kv", {}, "fail", "inconclusive"),
        ("repeat-kv", {"known": "other"}, "pass", "not needed"),
        ("repeat-kv", {"kind": "nan_lost"}, "pass", "not needed"),
        ("mine:guard", {"known": "other"}, "pass", "ineffective"),
    ],
)
def test_a_guard_is_not_ineffective_against_a_fault_that_it_was_never_meant_for(guard, failure, unaltered, word):
    missed = [make_result("fail", A, guard=each, **failure) for each in (None, guard)]
    passing = [make_result("pass", B, guard=each) for each in (None, guard)]
    assert [each.word for each in guard_verdicts(make_run(*missed, *passing, make_result(unaltered, C)))] == [word]
    assert [each.word for each in guard_verdicts(make_run(*missed, make_result(unaltered, C)))] == ["ineffective"]


@pytest.mark.parametrize(("added_range", "shown"), [((-0.02, 0.3), "-1% to +15%"), ((-3, 5), "-"), (None, "-")])
def test_added_time_is_an_interval_or_nothing(added_range, shown):
    cost = Cost(calls=1, seconds=2, added_seconds=0.1, added_bytes=0, added_range=added_range)
    (row,) = guards_section(judge(make_run(make_result(), make_result(guard="repeat-kv", cost=cost)))).rows
    assert row[-2] == shown


def test_where_chooses_cases_and_the_next_command_shrinks_the_stored_run(cli_here, tmp_path):
    words = ["run", "--backend=mine:v_with_k_row_stride", "--guard=none", "--jobs=1", "--out=out", "--label=night 1"]
    done = cli_here(*words, "--where=v_layout=padded", "--where=dtype=fp16")
    assert "suite smoke where v_layout=padded and dtype=fp16" in done.stdout
    assert "trigger: sdpa-harness shrink out\n" in done.stdout
    run = read_run(tmp_path / "out")
    assert {Case.from_id(each.case).axis("v_layout") for each in run.results} == {"padded"}
    assert (run.header.label, bool(run.header.started)) == ("night 1", True)
    assert len(run.header.environment.torch_commit) == 40


@pytest.mark.parametrize(("where", "message"), [("q_len=99999", "no case has q_len=99999"), ("qlen=1", "qlen")])
def test_a_condition_that_chooses_nothing_is_refused(cli_here, where, message):
    done = cli_here("run", f"--where={where}")
    assert (done.returncode, message in done.stderr) == (2, True)
