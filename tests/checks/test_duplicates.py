"""A check that repeats the call of one that has passed skips the invariants."""

from dataclasses import replace

import pytest

from builders import kinds, setup_of
from sdpa_cases import Case
from sdpa_harness.backends import SdpaBackend
from sdpa_harness.checks import dense
from sdpa_harness.checks.check import Check
from sdpa_harness.checks.pipeline import run_check
from sdpa_harness.targets import Target

AXES = {"dtype": "bf16", "q_len": 40, "grads": "qkv"}


@pytest.fixture
def check(monkeypatch):
    """Runs a check in this process, and returns its result and how often it called the backend."""
    dense._passed_checks.cache_clear()
    calls, uncounted = [], SdpaBackend.run

    def counted(self, problem, inputs, guard, answer, **options):
        uncounted(self, problem, inputs, guard, answer, **options)
        calls.append(answer)
        if run.error:
            answer.outputs["out"] = answer.outputs["out"] + run.error

    def run(backend, guard=None, *, repeat=0, error=0, **axes):
        calls.clear()
        run.error = error
        setup = setup_of(Check(Case.of(**AXES | axes), Target(backend), guard and Target(guard)))
        return run_check(replace(setup, repeat=repeat)), len(calls)

    monkeypatch.setattr(SdpaBackend, "run", counted)
    yield run
    dense._passed_checks.cache_clear()


def test_a_duplicate_makes_its_own_call_and_gets_the_result_that_it_would_get_alone(check):
    alone, all_calls = check("default")
    dense._passed_checks.cache_clear()
    check("cpu")
    result, calls = check("default")
    assert result == alone
    assert calls == 2 < all_calls  # One is in inference, where torch may choose another kernel.


def test_a_guard_makes_duplicates_of_layouts(check):
    _, first = check("cpu", "contiguous-qkv", v_layout="bshd")
    _, second = check("cpu", "contiguous-qkv", v_layout="padded")
    assert second == 1 < first


@pytest.mark.parametrize(
    "second",
    [
        {"backend": "cpu"},
        {"backend": "math"},
        {"backend": "default", "v_layout": "bshd"},
        {"backend": "default", "grad_out_layout": "bshd"},
        {"backend": "default", "repeat": 1},
        {"backend": "default", "after": Case.of(**AXES, k_layout="bshd")},
        {"backend": "torch.nn.functional:scaled_dot_product_attention"},
    ],
    ids=str,
)
def test_any_other_check_makes_all_of_its_calls(check, second):
    _, alone = check(**second)
    dense._passed_checks.cache_clear()
    check("cpu")
    assert check(**second)[1] == alone


def test_a_duplicate_with_other_bits_is_judged_by_itself(check):
    check("cpu")
    assert ("mismatch", "out") in kinds(check("default", error=0.5)[0])


def test_a_check_that_failed_spares_no_call(check):
    failed, calls = check("cpu", error=0.5)
    again, calls_again = check("default", error=0.5)
    assert (failed.status, again.status, calls_again) == ("fail", "fail", calls)
