"""What a patch does to a model, judged on MATH. The checks run here, so these patches leave the process alone."""

import re

import pytest
import torch

import team_models
from builders import check_here, setup_of
from sdpa_cases import Case
from sdpa_harness.checks import model as model_checks
from sdpa_harness.checks.check import Check
from sdpa_harness.checks.pipeline import run_check
from sdpa_harness.errors import UsageError
from sdpa_harness.targets import Target


@pytest.fixture(autouse=True)
def forget_the_last_model():
    model_checks._reference.cache_clear()


def check(model, patch=None, backend="default", guard=None):
    target = Target(f"team_models:{patch or guard}", is_patch=bool(patch)) if patch or guard else None
    return run_check(setup_of(Check(Case.from_id(f"model:team_models:{model}"), Target(backend), target)))


@pytest.mark.parametrize(
    ("model", "patch", "effect"),
    [
        ("encoder", "contiguous", "equal"),
        ("encoder", "while_entered", "equal"),
        ("encoder", "returning_its_undo", "equal"),
        ("remembering", "contiguous", "equal"),
        ("compiled", "contiguous", "equal"),
        ("encoder", "fold_scale", "rounding"),
        ("encoder", "without_sdpa", "rounding"),
        ("fp64_encoder", "fold_scale", "rounding"),
        ("bf16_encoder", "fold_scale", "rounding"),
        ("bf16_encoder", "upcast", "rounding"),
        ("training", "fold_scale", "rounding"),
        ("pipeline", "fold_scale", "rounding"),
        ("generating", "fold_scale", "rounding"),
        ("generating", "unmask_hidden_rows", "rounding"),
        ("encoder", "by_mock", "equal"),
        ("encoder", "returning_what_it_replaced", "equal"),
        ("long_encoder", "fold_scale", "rounding"),
        ("long_encoder", "fold_scale_into_weights", "rounding"),
        ("training_with_dropout", "eager_with_dropout", "rounding"),
        ("training_with_dropout", "contiguous", "wrong"),
        ("long_encoder", "drop_mask", "wrong"),
        ("generating_longer", "wrong_late_in_bf16", "wrong"),
        ("generating_longer", "fold_scale", "rounding"),
        ("generating_longer", "fold_scale_into_weights", "rounding"),
        ("summing_over_padding", "unmask_hidden_rows", "wrong"),
        ("training_on_padding", "fold_scale", "rounding"),
        ("training_on_padding", "detach_keys", "wrong"),
        ("checkpointed", "fold_scale", "rounding"),
        ("checkpointed", "detach_keys", "wrong"),
        ("training_in_fp64", "fold_scale", "rounding"),
        ("training_in_fp64", "detach_keys", "wrong"),
        ("generating", "fold_scale_into_weights", "rounding"),
        ("generating", "wrong_when_decoding_in_bf16", "wrong"),
        ("with_a_plain_object_as_output", "zero_the_head", "wrong"),
        ("encoder", "drop_mask", "wrong"),
        ("encoder", "downcast", "wrong"),
        ("encoder", "by_a_wrapper", "wrong"),
        ("fp64_encoder", "drop_mask", "wrong"),
        ("bf16_encoder", "drop_mask", "wrong"),
        ("bf16_encoder", "drop_mask_in_bf16", "wrong"),
        ("bf16_encoder", "wrong_scale", "wrong"),
        ("training", "detach_keys", "wrong"),
        ("pipeline", "drop_mask", "wrong"),
        ("generating", "drop_mask", "wrong"),
        ("generating", "wrong_scale", "wrong"),
    ],
)
def test_a_patch_fails_exactly_if_it_changes_more_than_the_rounding(model, patch, effect):
    result = check(model, patch)
    assert (result.model.effect, result.idle) == (effect, False)
    assert result.status == ("fail" if effect == "wrong" else "pass")
    assert {finding.kind for finding in result.findings} <= {"changes_model"}
    assert bool(result.model.why_no_distance) == bool(re.search("fp64|dropout", model))


def test_a_wrong_patch_is_shown_at_the_first_layer_that_it_changes():
    assert "the output of Encoder.layers.0 " in check("generating", "drop_mask").findings[0].message


@pytest.mark.parametrize(
    ("guard", "effect"), [("upcasting_decorator", "rounding"), ("mask_dropping_decorator", "wrong")]
)
def test_a_decorator_is_compared_like_a_patch(guard, effect):
    assert check("encoder", guard=guard).model.effect == effect


@pytest.mark.parametrize("model", ["encoder", "generating", "training_with_dropout", "remembering", "pipeline"])
def test_a_patch_that_does_not_engage_is_idle(model):
    result = check(model, "only_on_rocm")
    assert (result.status, result.idle, result.model.effect) == ("pass", True, "equal")


@pytest.mark.parametrize("model", ["encoder", "bf16_encoder", "training", "generating", "pipeline"])
def test_a_right_kernel_is_about_as_far_from_higher_precision_as_math(model):
    run = check(model, backend="cpu").model
    assert 0 < run.math_distance < (1e-6 if model == "encoder" else 0.02)
    assert run.distance < 4 * run.math_distance or model == "training"  # A loss is one number, which may hit by chance.


def test_a_wrong_kernel_shows_in_each_layer_and_in_the_distance():
    result = check("bf16_encoder", backend="team_models:wrong_on_a_strided_value")
    assert [finding.module for finding in result.findings] == [f"Encoder.layers.{number}" for number in range(3)]
    assert all(layer.ratio > 1 for layer in result.model.layers)
    assert result.model.distance > 4 * result.model.math_distance


def test_a_backward_is_judged_only_if_the_model_makes_one():
    kernel = "team_models:with_wrong_value_gradient"
    assert {finding.tensor for finding in check("training", backend=kernel).findings} == {"dv"}
    assert check("bf16_encoder", backend=kernel).status == "pass"
    assert check("training", backend="sample_kernels:forward_only").status == "unsupported"


def test_a_model_may_change_a_calls_output_in_place_where_autograd_allows_that():
    assert check("changing_its_output_in_place", backend="math").status == "pass"


def test_dropout_is_judged_on_the_weights_that_it_kept():
    assert check("training_with_dropout").status == "pass"
    assert check("training_with_dropout", backend="team_models:wrong_on_a_strided_value").status == "fail"


def test_a_call_that_cannot_be_judged_is_no_pass():
    result = check("with_nan_weights")
    assert result.status == "unsupported"
    assert "Encoder.layers.1 cannot be judged: its q holds NaN" in result.reason


@pytest.mark.skipif(torch.__version__ < "2.5", reason="MATH gives NaN there too")
def test_nan_that_a_kernel_may_give_to_an_empty_row_must_not_reach_the_next_layer():
    result = check("with_a_hidden_item", backend="team_models:with_nan_in_empty_rows")
    assert (result.status, [finding.kind for finding in result.findings]) == ("fail", ["nonfinite"])


def test_a_patch_cannot_be_judged_on_a_model_that_returns_nothing():
    with pytest.raises(UsageError, match="returns no tensor"):
        check("without_an_output", "contiguous")


@pytest.mark.parametrize(("layout", "is_idle"), [("contiguous", True), ("bshd", False)])
def test_a_decorator_may_act_in_the_backward_alone(layout, is_idle):
    result = check_here("default", team_models.grad_out_copying_decorator, grads="qkv", grad_out_layout=layout)
    assert (result.status, result.idle) == ("pass", is_idle)


def test_a_layer_that_falls_to_math_has_torchs_reason(monkeypatch):
    monkeypatch.setenv("FALLING", "1")
    for backend in ("default", "cpu"):
        result = check("falling_to_math", backend=backend)
        assert result.on_math == ("Encoder.layers.1",)
        assert [list(layer.kernels) for layer in result.model.layers] == [["cpu"], ["math"], ["cpu"]]
        assert "stride 1" in result.model.layers[1].kernels["math"]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("without_attention", ["makes no call of scaled_dot_product_attention", "in without_attention"]),
        ("missing_its_weights", ["no weights.bin", "in missing_its_weights: return _read", "in _read_weights: raise"]),
        ("with_wrong_inputs", ["RuntimeError", "team_models.py:", "in attend: return F.scaled"]),
        ("returning_only_the_model", ["must return (model, inputs)", "it returned Encoder"]),
        ("with_hidden_state", ["gives other results when it runs again"]),
    ],
)
def test_a_model_that_will_not_do_is_refused_with_its_own_frames(model, words):
    with pytest.raises(UsageError) as raised:
        check(model)
    assert [each for each in words if each not in str(raised.value)] == []
    assert "sdpa_harness" not in str(raised.value)


def test_a_patch_may_act_on_a_built_in_model():
    pytest.importorskip("transformers")
    case = Case.of(model="gpt2", q_len=9)
    patch = Target.of(lambda model: lambda *args, **kwargs: [model(*args, **kwargs)[0] * 2])
    result = run_check(setup_of(Check(case, Target("default"), Target(patch.name, patch.pickled, is_patch=True))))
    assert [finding.kind for finding in result.findings] == ["changes_model"]


def test_a_context_manager_is_left_after_the_run():
    before = team_models.Attention.attend
    check("encoder", "while_entered")
    assert team_models.Attention.attend is before
