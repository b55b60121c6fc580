import re
import subprocess
import sys
from contextlib import closing

import pytest
import torch

from builders import check_here, kinds, setup_of
from folders import ROOT
from sdpa_cases import Case, CaseError, suite
from sdpa_cases.values import values
from sdpa_harness.backends.environment import describe_environment
from sdpa_harness.backends.loading import backends_for_suite, load_backend
from sdpa_harness.checks.check import Check
from sdpa_harness.diagnose.diagnosis import diagnose
from sdpa_harness.diagnose.explain import explanation
from sdpa_harness.libraries import standalone_sources
from sdpa_harness.oracle.compare import Oracle
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.reference import Interpretation
from sdpa_harness.runner.request import Request
from sdpa_harness.runner.session import Session
from sdpa_harness.targets import Target

CPU = torch.device("cpu")
ADAPTERS = sorted((ROOT / "harness/sdpa_harness/libraries").glob("*/*_attention.py"))


def needs(name):
    if reason := load_backend(Target(name)).why_unavailable(CPU):
        pytest.skip(reason)


@pytest.mark.parametrize(
    ("backend", "axes"),
    [
        ("onnx-torch", {"rotary": "interleaved", "rotary_dim": 8, "position_ids": True, "merged_heads": True}),
        ("onnx-reference", {"dtype": "bf16", "left": 2, "right": 1, "past": 5, "scores": "weights"}),
        ("onnxruntime", {"causal": True, "lengths": "empty", "offset": "end", "kv_heads": 1, "softcap": 2}),
        ("onnxruntime", {"dtype": "fp16", "rotary": "half", "past": 5, "mask": "holes", "scores": "masked"}),
        ("onnx-export", {"mask": "dead_rows"}),
        ("xla", {"dtype": "bf16", "mask": "holes", "mask_type": "additive", "prescaled": True, "grads": "qkvm"}),
        ("flex-eager", {"causal": True, "offset": -2, "left": 4, "softcap": 2}),
        ("compiled", {"causal": True, "grads": "qkv"}),
        ("inductor-fused", {"scale": 0.5}),
    ],
)
@pytest.mark.slow
def test_a_library_passes(backend, axes):
    needs(backend)
    result = check_here(backend, **axes)
    assert (result.status, result.findings) == ("pass", [])
    assert result.kernel == "cpu" or backend not in ("compiled", "inductor-fused")


@pytest.mark.parametrize("backend", ["default", "sample_kernels:correct", "compiled"])
def test_a_backend_without_a_feature_declines(backend):
    needs(backend)
    assert check_here(backend, softcap=2).reason in ("has no softcap", "has no parameter softcap")


@pytest.mark.slow
def test_a_call_that_dynamo_leaves_uncompiled_is_an_error():
    needs("compiled")
    with torch.compiler.set_stance("force_eager"):
        result = check_here("compiled", q_len=5)
    assert (result.status, "without its compiled code" in result.findings[0].message) == ("error", True)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    assert "pip install 'sdpa-harness[jax]'" in check_here("xla").reason


@pytest.mark.parametrize("adapter", ADAPTERS, ids=lambda path: path.stem)
def test_the_copy_of_an_adapter_imports_nothing_of_ours_but_its_neighbours(adapter):
    function, files = standalone_sources(f"sdpa_harness.libraries.{adapter.parent.name}.{adapter.stem}:attention")
    assert function == f"{adapter.stem}:attention"
    for text in files.values():
        assert not re.search(r"(import|from) sdpa_", text)
        assert {f"{name}.py" for name in re.findall(r"import (refusals|triton_interpreter)", text)} <= files.keys()


def test_a_function_that_is_no_adapter_needs_no_copy():
    assert standalone_sources("mine:attention") == ("mine:attention", {})


def test_they_run_only_when_they_or_their_suite_are_named():
    assert list(backends_for_suite("pr")) == ["math", "cpu", "efficient", "flash", "cudnn", "overrideable", "default"]
    assert list(backends_for_suite("onnx")) == ["onnx-torch", "onnxruntime", "onnx-reference", "onnx-export"]
    assert all(Case.from_id(case.id) == case for name in ("onnx", "compiled") for case in suite(name))


@pytest.mark.slow
def test_an_inverted_bool_mask_is_caught_and_named(monkeypatch):
    needs("onnx-torch")
    import torch.onnx.ops

    real = torch.onnx.ops.attention
    monkeypatch.setattr(torch.onnx.ops, "attention", lambda q, k, v, mask, *rest: real(q, k, v, ~mask, *rest))
    assert ("mismatch", "out") in kinds(check_here("onnx-torch", mask="holes"))
    check = Check(Case.of(mask="holes"), Target("onnx-torch"))
    assert explanation(setup_of(check)) == "the mask is inverted"


def test_the_references_gradients_pass_through_the_softcap():
    problem = Case.of(dtype="fp64", softcap=1.5, left=3, grads="qkv").problem
    q, k, v = leaves = [values(problem)[name].clone().requires_grad_() for name in "qkv"]
    scores = 1.5 * (q @ k.mT / 4 / 1.5).tanh()
    out = scores.masked_fill(torch.ones(17, 17).tril(-4).bool(), -torch.inf).softmax(-1) @ v
    ours = Oracle(problem, CPU).expectation(Interpretation(Conventions())).tensors
    for name, theirs in zip("qkv", torch.autograd.grad(out, leaves, values(problem)["grad_out"]), strict=True):
        torch.testing.assert_close(ours[f"d{name}"].value, theirs)


@pytest.mark.parametrize(
    ("axes", "call"),
    [
        ({"causal": True}, "__cudnn$fmhaSoftmax"),
        ({"mask": "padding", "mask_type": "additive"}, "__cudnn$fmhaScaleBiasSoftmax"),
    ],
)
@pytest.mark.slow
def test_xla_lowers_to_cudnns_custom_call(monkeypatch, axes, call):
    jax = pytest.importorskip("jax")
    from sdpa_harness.libraries.jax import jax_attention

    assert "needs a CUDA device" in check_here("xla-cudnn").reason
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000)
    inputs = Case.of(dtype="bf16", q_len=64, head_dim=64, **axes).inputs()
    settings, tensors = jax_attention._xla_arguments(
        "cudnn", inputs.q, inputs.k, inputs.v, **inputs.options, prescaled=True
    )
    forms = {name: jax.ShapeDtypeStruct(tuple(each.shape), "bfloat16") for name, each in tensors.items()}
    assert jax_attention._cudnn_kernel_name(settings, tuple(forms.items())) == call


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["xla", "xla-cudnn", "flex", "compiled"])
def test_on_a_gpu(backend):
    if describe_environment(torch.device("cuda")).is_stand_in:
        pytest.skip("the stand-in GPU runs no compiled kernel")
    result = check_here(backend, device="cuda", dtype="bf16", q_len=128, head_dim=64, causal=True, grads="qkv")
    if result.status == "unsupported":
        pytest.skip(result.reason)
    assert result.status == "pass"


@pytest.mark.slow
def test_a_librarys_failure_shrinks_to_a_script_that_needs_only_that_library(tmp_path):
    needs("onnx-reference")
    case = Case.of(batch=1, heads=1, q_len=2, kv_len=3, head_dim=2, softcap=2, past=1, scores="raw")
    with closing(Session(Request(backends=["math"], guards=["none"], baseline="none", device="cpu"))) as session:
        diagnosis = diagnose(session, session.workers()[0], Check(case, Target("onnx-reference")), tmp_path)
    if diagnosis.original.status == "pass":
        pytest.skip("this onnx has fixed the fault")
    assert diagnosis.trigger.needs == ["a softcap", "scores raw"]
    without_us = "import runpy, sys; sys.modules.update(sdpa_harness=None, sdpa_cases=None); runpy.run_path('repro.py')"
    done = subprocess.run([sys.executable, "-c", without_us], cwd=tmp_path, capture_output=True, text=True)
    assert "AssertionError: scores is off" in done.stderr


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"softcap": -1}, "softcap needs a finite number above 0"),
        ({"past": 17}, "past needs more keys"),
        ({"rotary": "half", "rotary_dim": 3}, "rotary needs an even number"),
        ({"position_ids": True}, "position_ids needs rotary"),
        ({"opset": 22}, "from 23 on"),
        ({"left": 2, "dropout": 0.5}, "left goes with no"),
    ],
)
def test_features_that_make_no_case_name_the_cause(axes, message):
    with pytest.raises(CaseError, match=message):
        Case.of(**axes)
