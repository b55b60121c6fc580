"""What every kind of case has in common: its inputs are watched, and an exception hides no other fault."""

import functools
import itertools

import pytest
import torch

from builders import check_here, kinds
from sample_kernels import correct
from sdpa_cases import Case
from sdpa_harness import packed, supports
from sdpa_harness.libraries.pytorch.packed_attention import gather

MODEL = {"model": "gpt2", "q_len": 9, "heads": 2}
KINDS = [
    {},
    {"replays": 3},
    {"huge": True},
    {"invalid": "short_v"},
    {"q_len": 0, "kv_len": 5},
    pytest.param(MODEL, marks=pytest.mark.slow),
]
REQUESTS = [{"requests": "2x9.1x5"}, {"requests": "2x9.1x5+1x10.2x7", "block": 4}]


def beyond(tensor):
    """One element that lies before the tensor's own."""
    return tensor.as_strided((1,), (1,), tensor.storage_offset() - 1)


def afterwards(damage):
    @supports(replay=True, invalid_calls=True)
    def kernel(query, key, value, **options):
        out = correct(query, key[..., : value.shape[-2], :].clone(), value, **options)
        damage(key.detach())
        return out

    return kernel


@pytest.mark.parametrize("axes", KINDS)
def test_a_kernel_that_zeroes_k_fails_on_every_kind(axes):
    if "model" in axes:
        pytest.importorskip("transformers")
    assert ("input_changed", "k") in kinds(check_here(afterwards(torch.Tensor.zero_), **axes))


@pytest.mark.parametrize("axes", KINDS[:-1])
def test_a_write_to_a_margin_fails_on_every_kind(axes):
    assert ("out_of_bounds_write", None) in kinds(check_here(afterwards(lambda key: beyond(key).zero_()), **axes))


@pytest.mark.slow
def test_a_backward_that_writes_to_a_models_k_fails():
    def kernel(query, key, value, **options):
        out = correct(query, key.clone(), value, **options)
        out.register_hook(lambda gradient: key.data.zero_() is None or gradient)
        return out

    pytest.importorskip("transformers")
    (finding, *_) = check_here(kernel, **MODEL, grads="qkv").findings
    assert (finding.kind, finding.message.startswith("in the backward")) == ("input_changed", True)


@pytest.mark.parametrize("axes", REQUESTS)
@pytest.mark.parametrize("tensor", range(4))
def test_packed_buffers_have_margins_of_nan_that_are_watched(axes, tensor):
    @packed(replay="any")
    def writes(*arguments):
        gather(*arguments)
        beyond(arguments[tensor]).zero_()

    @packed(replay="any")
    def reads(*arguments):
        gather(*arguments)
        arguments[3].add_(0 * beyond(arguments[tensor]))

    assert kinds(check_here(writes, **axes)) == {("out_of_bounds_write", None)}
    assert ("nonfinite", "out") in kinds(check_here(reads, **axes))


KEYS_SEEN = []


def remember(key):  # A kernel is pickled, and only a function of a module keeps its globals.
    KEYS_SEEN.append(key)


@pytest.mark.parametrize(
    ("axes", "calls"), [({"replays": 3}, 3), ({"huge": True}, 2), ({"invalid": "short_v"}, 1), ({"kv_len": 0}, 1)]
)
def test_only_a_dense_case_makes_the_calls_of_all_invariants(axes, calls):
    KEYS_SEEN.clear()
    check_here(afterwards(remember), **axes)
    assert len(KEYS_SEEN) == calls


@pytest.mark.parametrize(("refusal", "status"), [(NotImplementedError, "pass"), (RuntimeError, "error")])
def test_a_kernel_may_decline_the_values_of_an_invariant(refusal, status):
    def rejects_ones(query, key, value):
        if (value == 1).all():
            raise refusal("too plain")
        return correct(query, key, value)

    assert check_here(rejects_ones).status == status


def test_a_malformed_output_of_a_later_call_is_found():
    calls = itertools.count()

    def kernel(query, key, value):
        return correct(query, key, value).double() if next(calls) == 1 else correct(query, key, value)

    (finding,) = check_here(kernel).findings
    assert (finding.kind, finding.message.startswith("in a later call")) == ("dtype", True)


def test_a_corrupted_process_is_not_attributed_to_nan_in_unused_slots():
    @packed()
    def corrupts(*arguments):
        gather(*arguments)
        torch.set_default_dtype(torch.float64)

    try:
        assert kinds(check_here(corrupts, requests="1x5", unused="nan")) == {("process_state", None)}
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_write_in_a_later_step_keeps_its_kind():
    calls = itertools.count()
    kernel = afterwards(lambda key: next(calls) == 1 and key.zero_())
    assert kinds(check_here(kernel, replays=2)) == {("input_changed", "k")}


def test_a_huge_case_does_not_pass_without_the_call_for_its_weights_sum():
    def rejects_ones(query, key, value):
        if (value == 1).all():
            raise NotImplementedError("too plain")
        return correct(query, key, value)

    assert check_here(rejects_ones, huge=True).reason == "too plain"


@pytest.mark.slow
def test_an_exception_in_a_model_hides_neither_a_write_nor_a_lack_of_memory():
    def writes_and_raises(query, key, value, **options):
        key.zero_()
        raise RuntimeError

    def runs_out_later(query, key, value, **options):
        raise errors.pop()

    pytest.importorskip("transformers")
    errors = [MemoryError(), RuntimeError()]
    assert kinds(check_here(writes_and_raises, **MODEL)) == {("exception", None), ("input_changed", "k")}
    assert check_here(runs_out_later, **MODEL).status == "out_of_memory"


def test_an_earlier_call_is_named_if_it_corrupts_the_process_and_may_otherwise_raise():
    def kernel(query, key, value, harm):
        if query.shape[2] == 3:
            harm()
        return correct(query, key, value)

    earlier = Case.of(q_len=3)
    assert check_here(functools.partial(kernel, harm=lambda: 1 / 0), after=earlier).status == "pass"
    try:
        corrupts = functools.partial(kernel, harm=lambda: torch.set_default_dtype(torch.float64))
        (finding,) = check_here(corrupts, after=earlier).findings
    finally:
        torch.set_default_dtype(torch.float32)
    assert (finding.kind, finding.call) == ("process_state", earlier.id)
