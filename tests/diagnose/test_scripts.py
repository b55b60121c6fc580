"""Renders reproduction scripts and runs them in this process, to compare them with the harness's own code."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from builders import check_here, make_environment, setup_of
from sample_kernels import correct
from sdpa_cases import Case
from sdpa_cases.axes import AXIS_CHOICES
from sdpa_cases.values import values
from sdpa_harness import supports
from sdpa_harness.checks.check import Check
from sdpa_harness.diagnose import repro, script_runs
from sdpa_harness.diagnose.script import VALUE_FORMULAS, VALUES_FILE, Script
from sdpa_harness.diagnose.script_runs import Limit
from sdpa_harness.oracle.compare import Oracle
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.reference import Interpretation
from sdpa_harness.results.records import Finding
from sdpa_harness.selftest.paged import Paged
from sdpa_harness.selftest.planted import planted
from sdpa_harness.targets import Target


def run(script, attention, **names):
    exec(script.render(), names := {"attention": attention, **names})
    return names


def inputs_of(case):
    return run(Script(case, Finding("exception", "")), lambda *qkv, **options: None)


def stand_in(q, k, v, report=None, return_lse=False, **options):
    """Returns something for every output, so that a script runs to its end."""
    leaves = [each for each in (q, k, v, *options.values()) if type(each) is torch.Tensor and each.requires_grad]
    out = q.new_zeros(*q.shape[:-1], v.shape[-1]) + sum(leaf.sum() for leaf in leaves)
    if report is not None:
        report.update(dict.fromkeys(["scores", "present_key", "present_value", "rotated_q", "rotated_k"], out))
    return (out, out) if return_lse else out


@pytest.mark.parametrize("conventions", [Conventions(), Conventions(causal="bottom_right", empty_rows="mean")])
@pytest.mark.parametrize(
    "axes",
    [
        {"causal": True, "kv_len": 9, "heads": 4, "kv_heads": 2, "grads": "qkv"},
        {"mask": "dead_rows", "mask_type": "additive", "grads": "qkvm"},
        {"mask": "lower_right", "mask_type": "causal_bias", "kv_len": 20},
        {"rank": 2, "batch": 1, "heads": 1, "causal": True, "kv_len": 20, "grads": "q"},
        {"softcap": 2, "left": 3, "right": 2, "lengths": "ragged", "offset": "end", "scores": "weights"},
        {"rotary": "half", "rotary_dim": 8, "past": 3, "mask": "holes", "mask_keys": 11, "scores": "capped"},
        {"rotary": "interleaved", "left": 2, "offset": -2, "scores": "masked"},
        {"kv_len": 30, "left": 4, "softcap": 2, "alibi": True, "sinks": True, "lse": True, "grads": "qkvs"},
        {"kv_len": 30, "causal": True, "alibi": True, "lse": True, "heads": 4, "kv_heads": 2},
    ],
)
def test_a_scripts_reference_agrees_with_the_oracle(axes, conventions, tmp_path):
    case = Case.of(dtype="fp64", **axes)
    problem = case.problem
    sizes = script_runs.write_values(setup_of(Check(case, Target("math"))), tmp_path / VALUES_FILE)
    ours = Oracle(problem, torch.device("cpu")).expectation(Interpretation(conventions)).tensors
    for name in ("out", *problem.gradients, *problem.side_outputs):
        script = Script(case, Finding("mismatch", "", tensor=name), stored_sizes=sizes, conventions=conventions)
        expected = run(script, stand_in, __file__=str(tmp_path / "repro.py"))["expected"]
        wanted = ours[name].value.reshape(expected.shape)
        wanted = wanted.clamp(min=-1e4 if name == "lse" else torch.finfo(torch.float64).min)
        torch.testing.assert_close(expected, wanted, rtol=1e-6, atol=1e-7, msg=name)


@pytest.mark.parametrize("mask", AXIS_CHOICES["mask"][1:])
def test_a_script_builds_the_cases_mask_and_layouts(mask):
    case = Case.of(batch=5, kv_len=140, mask=mask, k_layout="packed_kv", v_layout="packed_kv", mask_layout="odd_rows")
    names, inputs = inputs_of(case), case.inputs()
    theirs, ours = names["mask"], inputs.options["attn_mask"]
    if mask in ("holes", "dead_rows"):  # These are random.
        assert torch.equal(theirs.any(-1), ours.any(-1))
        assert float(theirs.float().mean()) == pytest.approx(float(ours.float().mean()), abs=0.03)
    else:
        assert torch.equal(theirs, ours)
    for name, view in inputs.views.items():
        assert (names[name].stride(), names[name].storage_offset()) == (view.stride(), view.storage_offset())


@pytest.mark.parametrize("invalid", AXIS_CHOICES["invalid"][1:])
def test_a_script_makes_the_cases_invalid_call(invalid):
    case = Case.of(invalid=invalid, mask="holes" if "mask" in invalid else "none")
    names, inputs = inputs_of(case), case.inputs()
    assert names["options"].keys() == inputs.options.keys()
    assert [names[name].shape for name in "qkv"] == [inputs.q.shape, inputs.k.shape, inputs.v.shape]
    assert "mask" not in names or names["mask"].shape == inputs.options["attn_mask"].shape


@pytest.mark.parametrize("kind", VALUE_FORMULAS)
def test_a_script_draws_values_of_the_cases_size(kind):
    case = Case.of(values=kind, q_len=100, head_dim=64)
    names = inputs_of(case)
    for name, ours in values(case.problem).items():
        assert float(names[name].abs().mean()) == pytest.approx(float(ours.abs().mean()), rel=0.1)


def damaged(damage):
    def kernel(query, key, value, **options):
        out = correct(query, key.clone(), value, **options)
        return damage(out, key)

    return kernel


@pytest.mark.parametrize(
    ("kernel", "axes", "kind"),
    [
        (damaged(lambda out, key: out.nan_to_num()), {}, "nan_lost"),
        (damaged(lambda out, key: out.double()), {"grads": "kv", "autograd": "func"}, "dtype"),
        (damaged(lambda out, key: out + key.data.zero_().sum()), {"grads": "qv"}, "input_changed"),
        (damaged(lambda out, key: out + 1e-7 * torch.rand_like(out)), {}, "not_repeatable"),
        (lambda query, key, value: query, {"invalid": "short_v"}, "accepted_invalid"),
        (lambda *qkv, dropout_p: correct(*qkv), {"dropout": 0.5, "q_len": 40}, "dropout_rate"),
    ],
)
def test_a_scripts_assertion_fails_on_its_fault_alone(kernel, axes, kind):
    def right(query, key, value, **options):
        assert key.shape == value.shape
        return F.scaled_dot_product_attention(query, key, value, **options)

    findings = check_here(supports(invalid_calls=True)(kernel), **axes).findings
    script = Script(Case.of(**axes), next(each for each in findings if each.kind == kind))
    run(script, right)
    with pytest.raises(AssertionError):
        run(script, kernel)


def test_a_script_compares_the_traced_shape_with_the_real_one():
    def reporting(traced):
        return lambda q, k, v, report: report.update(traced_shape=(traced, (2, 3)))

    script = Script(Case.of(), Finding("traced_shape", "", "out"))
    run(script, reporting((2, 3)))
    with pytest.raises(AssertionError, match="traced and real shapes"):
        run(script, reporting((2, 4)))


@pytest.mark.parametrize(
    "axes",
    [
        {"left": 3, "alibi": True, "sinks": True, "softcap": 2, "lse": True},
        {"block": 4, "shuffled": True, "fused": True, "unused": "nan", "fp8_cache": True},
    ],
)
def test_a_script_for_packed_requests_tells_a_right_kernel_from_a_wrong_one(axes):
    case = Case.of(requests="3x9.1x6+1x10.3x9", causal=True, heads=4, kv_heads=2, pad_tokens=1, **axes)
    script = Script(case, Finding("input_changed", ""), limit=Limit("largest", 1e-4))
    run(script, Paged())
    run(replace(script, finding=Finding("mismatch", "", tensor="lse")), Paged())
    with pytest.raises(AssertionError, match="in step 2"):
        run(script, planted("paged/stale-lengths"))


@pytest.mark.parametrize("gradient", ["dk", "dsinks"])
def test_a_script_for_packed_requests_compares_gradients(gradient):
    case = Case.of(requests="3x9.0x0.2x6", heads=4, kv_heads=2, pad_tokens=1, sinks=True, grads="qkvs")
    assert (
        run(Script(case, Finding("mismatch", "", tensor=gradient), limit=Limit("largest", 1e-4)), Paged())["error"] > 0
    )


@pytest.mark.parametrize(
    ("backend", "guard"),
    [
        ("math", "contiguous-qkv+expand-mask"),
        ("sample_kernels:correct", None),
        pytest.param("transformers-sdpa", None, marks=pytest.mark.slow),
    ],
)
def test_a_script_imports_the_checks_backend_and_guards(backend, guard, tmp_path, monkeypatch):
    if backend == "transformers-sdpa":
        pytest.importorskip("transformers")
    repro.copy_adapters(backend, tmp_path, repro.UsersKernel())
    monkeypatch.syspath_prepend(tmp_path)
    check = Check(Case.of(), Target(backend), guard and Target(guard))
    exec(repro.kernel_code(check, make_environment(), Conventions(), repro.UsersKernel()), names := {"torch": torch})
    q, k, v = torch.randn(3, 1, 2, 5, 8)
    torch.testing.assert_close(names["attention"](q, k, v), F.scaled_dot_product_attention(q, k, v))
