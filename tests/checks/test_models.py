import copy
import pickle

import pytest
import torch

import sample_kernels
from builders import check_here, make_result, make_run, review
from sdpa_cases import Case, CaseError, models, suite
from sdpa_harness.capturing.intercept import intercepting
from sdpa_harness.guards import install
from sdpa_harness.results.known_issues import load_known_issues, mark_known
from sdpa_harness.results.records import Finding
from sdpa_harness.selftest.planted import FAULTS

MODERNBERT = {"model": "modernbert", "q_len": 150, "heads": 2, "mask": "padding"}
UNET = {"model": "unet", "q_len": 16, "kv_len": 9, "heads": 2, "mask": "padding"}
FAULTY = [
    (MODERNBERT, FAULTS["layout/value-with-key-row-stride"](), "contiguous-qkv", "ModernBertModel.layers.0.attn"),
    (UNET, sample_kernels.masks_only_the_first_row, "expand-mask", "transformer_blocks.0.attn2"),
]


def build(axes):
    pytest.importorskip("diffusers" if axes["model"] in ("unet", "dit") else "transformers")
    return models.build(Case.of(**axes).problem, torch.device("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize(("axes", "kernel", "guard", "layer"), FAULTY)
def test_the_report_names_the_layer_and_the_guard_that_is_needed(axes, kernel, guard, layer):
    build(axes)
    off, on = check_here(kernel, **axes), check_here(kernel, guard, **axes)
    assert (off.status, on.status) == ("fail", "pass")
    assert off.model.difference > 0.01 > 1e-5 > on.model.difference
    assert off.findings[0].module.endswith(layer)
    sections = review(make_run(off, on)).sections
    assert [guard, "needed"] in [row[:3:2] for section in sections for row in section.rows]
    assert f"{layer}: out[" in sections[0].items[0].lines[0]


@pytest.mark.slow
@pytest.mark.parametrize(("axes", "kernel", "guard", "layer"), FAULTY)
@torch.no_grad()
def test_the_installed_guard_restores_the_model(axes, kernel, guard, layer):
    runnable = build(axes)
    right = runnable.forward(runnable.model)
    with intercepting(lambda call: call.run(kernel)):
        assert (runnable.forward(runnable.model) - right).abs().max() > 0.01
        with install(runnable.model, guard, force=True) as handle:
            torch.testing.assert_close(runnable.forward(runnable.model), right, atol=1e-4, rtol=1e-4)
            assert any(layer.endswith(name) or name.endswith(layer) for name in handle.modules)


@pytest.mark.slow
def test_a_guarded_modernbert_can_be_copied_checkpointed_and_compiled():
    model, tokens, contiguous = build(MODERNBERT).model, torch.ones(2, 9, dtype=torch.long), []
    right = model(tokens)[0]
    install(model, "contiguous-qkv", force=True)
    copied = pickle.loads(pickle.dumps(copy.deepcopy(model))).train()
    copied.gradient_checkpointing_enable()
    with intercepting(lambda call: contiguous.append(call.v.is_contiguous()) or call.run()):
        copied(tokens)[0].sum().backward()
    assert contiguous == [True] * 4
    torch.testing.assert_close(torch.compile(model, backend="eager")(tokens)[0], right)


@pytest.mark.slow
def test_the_newer_dispatcher_of_diffusers_gets_an_expanded_mask():
    flux = pytest.importorskip("diffusers.models.transformers.transformer_flux")
    attention, masks = flux.FluxAttention(query_dim=16, heads=2, dim_head=8), []
    install(attention, "expand-mask", force=True)
    with intercepting(lambda call: masks.append(call.tensors["mask"].shape) or call.run()):
        attention(torch.randn(2, 5, 16), attention_mask=torch.zeros(2, 1, 1, 5))
    assert masks == [(2, 1, 5, 5)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", {case.axis("model"): case for case in suite("models") if case.problem.dtype == "fp32"}.values(), ids=repr
)
def test_each_model_passes_on_stock_torch_with_more_than_256_keys(case):
    runnable, keys = build(case.axes()), []
    with torch.no_grad(), intercepting(lambda call: keys.append(call.k.shape[2]) or call.run()):
        runnable.forward(runnable.model)
    result = check_here("default", **case.axes())
    if not keys:
        assert (case.axis("model"), result.status) == ("t5", "unsupported")  # in transformers 4
        return
    assert (result.status, result.model.calls) == ("pass", len(keys))
    assert result.model.difference < 1e-4
    assert max(keys) > 256


@pytest.mark.slow
def test_a_wrong_gradient_is_found_in_its_layer():
    build(axes := {"model": "llama", "q_len": 20, "heads": 4, "kv_heads": 2, "grads": "qkv"})
    assert check_here("default", **axes).status == "pass"
    findings = check_here(FAULTS["gradients/group-keeps-one-head"](), **axes).findings
    assert {(each.module, each.tensor) for each in findings} == {
        (f"LlamaModel.layers.{layer}.self_attn", tensor) for layer in (0, 1) for tensor in ("dk", "dv")
    }
    assert check_here(sample_kernels.forward_only, **axes).status == "unsupported"


@pytest.mark.slow
def test_declined_calls_are_counted_and_raised_ones_are_errors():
    def supports_no_mask(query, key, value, scale=None):
        return sample_kernels.correct(query, key, value, scale=scale)

    build(UNET)
    result = check_here(supports_no_mask, **UNET)
    assert (result.status, result.model.calls, result.model.declined) == ("pass", 2, 2)
    assert check_here(supports_no_mask, **MODERNBERT).status == "unsupported"
    raised = check_here(sample_kernels.raises, **{**UNET, "q_len": 5})
    assert (raised.status, raised.findings[0].module.rpartition(".")[2]) == ("error", "attn1")


def test_a_known_issue_is_matched_on_the_call_inside_a_model():
    call = Case.of(causal=True, scale=-1).id
    result = make_result("fail", case=Case.of(**MODERNBERT).id, kernel="cpu+math")
    result.findings = [Finding("nonfinite", "", "out", call=call, kernel=kernel) for kernel in ("cpu", "math")]
    mark_known(result, load_known_issues())
    assert [finding.known for finding in result.findings] == ["cpu-causal-nonpositive-scale", None]


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"model": "gpt2", "causal": True}, "a model decides causal itself"),
        ({"model": "gpt2", "v_layout": "bshd"}, "a model decides its layouts"),
        ({"model": "dit", "q_len": 17}, "needs a square q_len"),
        ({"model": "llama_decode"}, "more keys than queries"),
        ({"model": "llama", "q_len": 20000}, "scores in a call"),
    ],
)
def test_axes_that_a_model_does_not_support_are_named(axes, message):
    with pytest.raises(CaseError, match=message):
        Case.of(**axes)
