import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nights import STATES, case, history_of, history_text, night, nights, outcomes

import strategies  # noqa: F401  It seeds Hypothesis.
from builders import make_result
from sdpa_harness.report.history import Heading
from sdpa_harness.results.records import Finding


@pytest.mark.parametrize(
    ("traces", "expected"),
    [
        (["ooxx"], [("BROKE", "ooxx")]),
        (["xxoo"], [("FIXED", "xxoo")]),
        (["oxxo"], [("FIXED", "oxxo")]),
        (["oxxoox"], [("BROKE", "oxxoox")]),
        (["oxoxo"], [("FLAKY", "oxoxo")]),
        (["oxoxoxx"], [("BROKE", "oxoxoxx")]),
        (["xxx"], [("ALWAYS", "xxx")]),
        (["ooo"], []),
        # A check that is declined, absent or out of memory is neither good nor bad.
        (["od.mx"], [("BROKE", "o...x")]),
        (["xxd."], [("UNTESTED", "xx..")]),
        (["oxxm"], [("UNTESTED", "oxx.")]),
        (["d.xx"], [("NEWLY_TESTED", "..xx")]),
        # A failure that gets worse is a regression, and one that gets milder is not fixed.
        (["xxc"], [("BROKE", "xxx")]),
        (["nnx"], [("BROKE", "xxx")]),
        (["xxX"], [("BROKE", "xxx")]),
        (["Xxn"], [("ALWAYS", "xxx")]),
        # An old failure does not hide a new one of its kind.
        (["xxxx", "ooxx"], [("ALWAYS", "xxxx"), ("BROKE", "ooxx")]),
    ],
)
def test_what_became_of_a_cause(tmp_path, traces, expected):
    assert outcomes(nights(tmp_path, *traces)) == expected


def test_while_nothing_changes_a_fault_is_flaky_only_once_it_has_come_back(tmp_path):
    nights(tmp_path, "oxoo", "ooxx", "xoxo", torch="2.13.0")
    assert outcomes(tmp_path) == [("BROKE", "ooxx"), ("FIXED", "oxoo"), ("FLAKY", "xoxo")]
    assert "last bad n1, first good n2; it came between n0 and n1" in history_text(tmp_path)
    assert "changed: nothing that a run records" in history_text(tmp_path)


def test_a_failure_that_its_own_run_could_not_repeat_is_flaky(tmp_path):
    failure = make_result("fail")
    failure.findings.append(Finding("not_reproduced", "it passed alone"))
    night(tmp_path, 0, make_result())
    night(tmp_path, 1, failure)
    assert outcomes(tmp_path) == [("FLAKY", "ox")]


def test_a_check_with_no_verdict_is_not_bad(tmp_path):
    night(tmp_path, 0, make_result())
    night(tmp_path, 1, make_result("error", kind="outside_kernel"))
    assert outcomes(tmp_path) == []


@pytest.mark.parametrize("other", [{"suite": "onnx"}, {"backend": "mine:kernel"}])
def test_two_runs_a_night_do_not_make_each_others_causes_new_or_untested(tmp_path, other):
    for number in range(2):
        night(tmp_path, number, make_result("fail", case(0)))
        second = make_result("fail", case(1), other.get("backend", "cpu"))
        night(
            tmp_path,
            number,
            second,
            header={
                "suite": other.get("suite", "smoke"),
                "label": f"n{number}b",
                "backends": [second.backend] if "backend" in other else [],
            },
        )
    assert outcomes(tmp_path) == (
        [("ALWAYS", ".x.x"), ("ALWAYS", "x.x.")] if "backend" in other else [("ALWAYS", "xxxx")]
    )


def test_the_answer_names_both_runs_what_changed_and_a_command(tmp_path):
    for number, (status, driver) in enumerate([("pass", "1"), ("pass", "2"), ("unsupported", "2"), ("fail", "3")]):
        commit = {"commit": f"{number}" * 40} if number else {}
        night(tmp_path, number, make_result(status), details={"driver": driver, "gpu": "X"}, header=commit)
    text = history_text(tmp_path)
    assert "last good n1, first bad n3" in text
    assert "changed: torch 2.13.1 -> 2.13.3, driver 2 -> 3, commit 1111111111 -> 3333333333\n" in text
    assert "cpu-test: cpu: wrong output: 1 check" in text
    assert "sdpa-harness run --case fp32-b1-h1-lq4-lk4-d8 --backend cpu --guard none --device cpu" in text


def test_a_known_issue_that_is_renamed_or_lost_is_the_same_fault(tmp_path):
    for number, known in enumerate([None, "A", "B"]):
        night(tmp_path, number, make_result("fail", known=known))
    assert outcomes(tmp_path) == [("ALWAYS", "xxx")]
    assert "known issue B: 1 check" in history_text(tmp_path)


def test_a_fix_says_when_only_some_checks_were_seen_to_pass(tmp_path):
    assert "only these were seen to pass" in history_text(nights(tmp_path, "xo", "x."))


def test_default_and_guarded_checks_join_the_cause_of_their_kernel(tmp_path):
    for number, status in enumerate(["pass", "fail"]):
        who = [("cpu", None), ("default", None), ("cpu", "fold-scale")]
        night(tmp_path, number, *(make_result(status, backend=name, guard=guard, kernel="cpu") for name, guard in who))
    [entry] = history_of(tmp_path).entries[Heading.BROKE]
    assert (entry.title, entry.counts) == ("cpu-test: cpu and default: wrong output: 3 checks", [0, 3])


def with_torches(folder, versions):
    """Torch 2.4 needs the guard, and no other does."""
    for number, version in enumerate(versions.split()):
        off = make_result("fail" if version in ("2.4", "2.4+cu126", "2.4a0+nv") else "pass")
        night(folder, number, off, make_result(guard="mine:guard"), torch=version)
    return folder


@pytest.mark.parametrize(
    ("versions", "heading", "advice"),
    [
        ("2.4 2.4 2.13", "FIXED", "Can go"),
        ("2.13 2.13 2.4", "BROKE", "Keep"),
        ("2.4 2.13 2.13 2.4", "BROKE", "Keep"),
        ("2.4 2.4 2.4 2.14.dev1", "ALWAYS", "Keep"),
        ("2.4 2.14.dev1 2.4 2.4", "ALWAYS", "Keep"),
        ("2.4 2.13 2.4 2.13", "ALWAYS", "Keep"),
        ("2.4 2.13 2.4 2.13 2.13", "ALWAYS", "Keep"),
        ("2.4 2.13 2.4 2.13 2.13 2.13 2.13", "FIXED", "Can go"),
        ("2.4+cu126 2.4.1+cu126 2.4+cu126 2.4.1+cu126", "ALWAYS", "Keep"),
        ("2.4a0+nv 2.4a0+nv 2.14.dev1", "ALWAYS", "Keep"),
        ("2.4" + " 2.14.dev1" * 9, "UNTESTED", "Can go"),
    ],
)
def test_history_speaks_of_the_newest_run_of_each_timeline_that_is_still_run(tmp_path, versions, heading, advice):
    entries = history_of(with_torches(tmp_path, versions)).entries
    assert entries.pop(Heading.GUARDS)[0].title.startswith(f"{advice}: mine:guard")
    assert [entry.heading.name for own in entries.values() for entry in own] == [heading]


def test_releases_are_compared_by_version_on_request(tmp_path):
    assert outcomes(with_torches(tmp_path, "2.13 2.4"), by_version=True) == [("FIXED", "xo")]


@settings(max_examples=12)
@given(st.text("oxXncdm", min_size=2, max_size=5), st.sampled_from("xXncdm."))
def test_only_a_pass_in_the_newest_run_can_make_a_fault_fixed_or_a_guard_go(tmp_path_factory, trace, last):
    folder = tmp_path_factory.mktemp("nights")
    for number, letter in enumerate(f"{trace}x{last}"):
        results = [make_result(**STATES[letter]), make_result(guard="mine:guard")] if letter != "." else []
        passing = [make_result(case=case(9), guard=guard) for guard in (None, "mine:guard")]
        night(folder, number, *results, *passing)
    text = history_text(folder)
    assert ("Fixed" in text, "Can go" in text) == (False, False)
