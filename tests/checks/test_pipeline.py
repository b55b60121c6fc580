"""Every kind of case goes through one pipeline, and either tests an invariant or says why it does not."""

import itertools

import pytest
import torch

from builders import check_here, kinds
from folders import ROOT
from sample_kernels import correct
from sdpa_harness import packed, supports
from sdpa_harness.adapters.packed_attention import gather
from sdpa_harness.checks.procedure import Procedure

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


def concrete(kind):
    return (
        [kind] if not kind.__subclasses__() else [each for child in kind.__subclasses__() for each in concrete(child)]
    )


@pytest.mark.parametrize("kind", concrete(Procedure))
def test_the_docs_give_the_reason_for_each_invariant_that_a_kind_leaves_out(kind):
    page = (ROOT / "docs/verdict.md").read_text()
    rows = [line for line in page.splitlines() if line.startswith("|") and kind.__name__ in line.split("|")[1]]
    assert not kind.__abstractmethods__
    for name in Procedure.__abstractmethods__:
        if reason := getattr(getattr(kind, name), "reason", None):
            assert any(f"`{name}`" in row and reason in row for row in rows), name


def test_a_spoilt_process_is_not_put_down_to_nan_in_unused_slots():
    @packed()
    def spoils(*arguments):
        gather(*arguments)
        torch.set_default_dtype(torch.float64)

    try:
        assert kinds(check_here(spoils, requests="1x5", unused="nan")) == {("process_state", None)}
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_write_in_a_later_step_keeps_its_kind():
    calls = itertools.count()
    kernel = afterwards(lambda key: next(calls) == 1 and key.zero_())
    assert kinds(check_here(kernel, replays=2)) == {("input_changed", "k")}


def test_a_huge_case_does_not_pass_without_its_identity():
    def takes_no_ones(query, key, value):
        if (value == 1).all():
            raise NotImplementedError("too plain")
        return correct(query, key, value)

    assert check_here(takes_no_ones, huge=True).reason == "too plain"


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
