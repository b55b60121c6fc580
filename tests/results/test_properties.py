"""A larger error, more wrong elements or fewer executed checks never make a verdict or advice more favourable."""

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import strategies  # noqa: F401  It seeds Hypothesis.
from builders import accept, judge, make_result, make_run, store
from sdpa_cases import Case
from sdpa_harness.results.known_issues import KnownIssue, mark_known
from sdpa_harness.results.records import Finding
from sdpa_harness.results.runs import read_run

GUARDS = ("repeat-kv", "mine:guard")
KEYS = [(Case.of(dtype=dtype).id, guard) for dtype in ("fp32", "bf16") for guard in (None, *GUARDS)]
ISSUE = KnownIssue(id="theirs", explanation="", backends=["cpu"], findings=["mismatch"], tensors=["out"], max_ratio=500)

findings = st.builds(
    Finding,
    st.sampled_from(["mismatch", "mismatch", "nonfinite", "bias", "nan_lost"]),
    st.just("wrong"),
    tensor=st.sampled_from(["out", "out", "dq"]),
    ratio=st.sampled_from([1.5, 4.0, 20.0, 1e4]),
    count=st.sampled_from([1, 16, 1632]),
)
states = st.sampled_from(["pass", "pass", "unsupported"]) | st.lists(findings, min_size=1, max_size=2)
rules = st.fixed_dictionaries({"gate": st.sampled_from([None, None, "mine:guard"])})
captured = st.sampled_from([None, None, "asked"])


@st.composite
def histories(draw):
    """The states of a baseline's checks, and those of a run that differs in one at most."""
    old = [draw(states) for _ in KEYS]
    new, at = old.copy(), draw(st.integers(0, len(KEYS) - 1))
    new[at] = draw(st.just(old[at]) | states)
    return old if draw(st.booleans()) else None, new, at


def results(found, captured=None):
    made = []
    for (case, guard), state in zip(KEYS, found, strict=True):
        result = make_result(state if isinstance(state, str) else "fail", case, guard=guard, captured=captured)
        result.findings = [] if isinstance(state, str) else list(map(replace, state))
        mark_known(result, [ISSUE])
        made.append(result)
    return made


def verdicts(old, new, rules, captured):
    """The exit code, and the guards that may be dropped."""
    judgement = judge(make_run(*results(new, captured), rules=rules), old and results(old))
    return judgement.outcome.exit_code, {each.guard for each in judgement.guards if each.word == "not needed"}


def is_no_better(after, before):
    return bool(after[0]) >= bool(before[0]) and after[1] <= before[1]


@settings(max_examples=120)
@given(histories(), rules, captured, st.sampled_from([1, 5, 1000]), st.sampled_from([1, 3, 100]))
def test_a_larger_error_or_more_wrong_elements(history, rules, captured, larger, more):
    old, new, at = history
    if not isinstance(new[at], str):
        grown = [replace(each, ratio=each.ratio * larger, count=each.count * more) for each in new[at]]
        after = verdicts(old, [*new[:at], grown, *new[at + 1 :]], rules, captured)
        assert is_no_better(after, verdicts(old, new, rules, captured))


@settings(max_examples=120)
@given(histories(), rules, captured)
def test_a_check_that_runs_out_of_memory_is_no_reason_to_drop_a_guard(history, rules, captured):
    old, new, at = history
    if new[at] != "unsupported":
        after = verdicts(old, [*new[:at], "out_of_memory", *new[at + 1 :]], rules, captured)
        assert after[1] <= verdicts(old, new, rules, captured)[1]


@settings(max_examples=120)
@given(histories(), rules, captured, st.sampled_from(["unsupported", "out_of_memory"]))
def test_a_pass_of_the_baseline_that_is_not_executed_is_never_green(history, rules, captured, status):
    old, new, at = history
    if old and old[at] == "pass" and (rules["gate"] is None or KEYS[at][1] == rules["gate"]):
        assert verdicts(old, [*new[:at], status, *new[at + 1 :]], rules, captured)[0]


@given(histories(), rules)
def test_a_run_that_is_cut_off_is_not_green_and_drops_no_guard(history, rules):
    old, new, at = history
    judgement = judge(make_run(*results(new)[:at], complete=False, rules=rules), old and results(old))
    assert judgement.outcome.exit_code == 2
    assert "not needed" not in [each.word for each in judgement.guards]


@settings(max_examples=30)
@given(histories(), rules, captured)
def test_storing_the_run_and_the_baseline_changes_no_verdict(tmp_path_factory, history, rules, captured):
    old, new, _ = history
    if old and set(map(str, old)) != {"unsupported"}:
        folder, run = tmp_path_factory.mktemp("stored"), make_run(*results(new, captured), rules=rules)
        stored = judge(read_run(store(run, folder / "run")), accept(make_run(*results(old)), folder / "baselines"))
        assert stored.outcome == judge(run, results(old)).outcome
