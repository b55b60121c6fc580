import pytest
from nights import case, history_text, night

from builders import make_result

# Each letter is a night: the guard fixes a failure (m), is idle, fails to fix, breaks, or is untested.
# In "s", the suite lacks the trigger.
# In "e", the guard lets a declined call run. In "o", memory runs out.
PAIRS = {"m": ("fail", "pass"), "i": ("pass", "pass"), "f": ("fail", "fail"), "b": ("pass", "fail")}
PAIRS |= {"u": ("unsupported", "unsupported"), "s": ("pass", "pass"), "e": ("unsupported", "pass")}
PAIRS |= {"o": ("out_of_memory", "out_of_memory")}


def guarded(folder, letters, guard="mine:guard", kernel="cpu", **options):
    for number, letter in enumerate(letters):
        off, on = PAIRS[letter.lower()]
        shared = {"case": case(letter == "s"), "kernel": kernel}
        results = (make_result(off, **shared), make_result(on, guard=guard, **shared))
        night(folder, number, *results, guards=[guard], complete=letter.islower(), **options)
    return folder


@pytest.mark.parametrize(
    ("letters", "expected"),
    [
        ("mmii", "Can go: mine:guard: not needed since n2"),
        ("mimi", "Can go: mine:guard: not needed since n3"),
        ("ii", "Can go: mine:guard: not needed in any run"),
        ("muii", "Can go: mine:guard: not needed since n2"),
        ("miu", "No verdict: mine:guard: untested in the newest run"),
        ("mb", "Can go: mine:guard: not needed since n1 (harmful)"),
        ("im", "Keep: mine:guard: needed"),
        ("mu", "Keep: mine:guard: needed (last seen in n0)"),
        ("ms", "Keep: mine:guard: needed (last seen in n0)"),
        ("mI", "No verdict: mine:guard: inconclusive"),  # A capital is a run that did not finish.
        ("uu", "No verdict: mine:guard: untested in the newest run"),
        ("ie", "Keep: mine:guard: needed only for declined calls"),
        ("ee", "Keep: mine:guard: needed only for declined calls"),
        ("mo", "Keep: mine:guard: needed (last seen in n0)"),
        ("iI", "No verdict: mine:guard: inconclusive"),
        ("ff", "No verdict: mine:guard: ineffective"),
    ],
)
def test_since_when_a_guard_has_not_been_needed(tmp_path, letters, expected):
    assert f" {expected} on cpu-test" in history_text(guarded(tmp_path, letters))


def test_a_guard_that_stops_fixing_a_fault_that_remains_cannot_simply_go(tmp_path):
    # To the second run alone, this known failure is none of the guard's business.
    for number, status in enumerate(["pass", "fail"]):
        results = [make_result("fail", known="A"), make_result(status, guard="fold-scale")]
        results += [make_result(case=case(0), guard=guard) for guard in (None, "fold-scale")]
        night(tmp_path, number, *results)
    assert " Keep: fold-scale: needed (last seen in n0)" in history_text(tmp_path)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (
            "mi",
            "Can go: mine:guard: not needed since n1 on cpu-test and rocm-gfx942; this says nothing of other platforms",
        ),
        ("mm", "Keep: mine:guard: needed on rocm-gfx942; not needed since n1 on cpu-test"),
        ("uu", "No verdict: mine:guard: not needed since n1 on cpu-test; untested in the newest run on rocm-gfx942"),
    ],
)
def test_a_guard_can_go_only_if_no_platform_needs_it(tmp_path, other, expected):
    guarded(tmp_path, "mi")
    assert f" {expected}\n" in history_text(guarded(tmp_path, other, platform="rocm-gfx942"))


def test_a_guard_stays_until_the_kernel_that_it_was_written_for_has_run(tmp_path):
    text = history_text(guarded(tmp_path, "ii", "contiguous-qkv"))
    assert "No verdict: contiguous-qkv: not needed in any run on cpu-test, but it was written for ROCm's" in text
    assert "Can go: contiguous-qkv" in history_text(
        guarded(tmp_path, "mi", "contiguous-qkv", "efficient", platform="rocm-x")
    )


def test_a_fault_that_returns_in_a_run_without_the_guard_makes_it_needed_again(tmp_path):
    guarded(tmp_path, "mi", torch="2.13.0")
    night(tmp_path, 30, make_result("fail", case(0)), torch="2.13.0")
    assert " Keep: mine:guard" in history_text(tmp_path)
