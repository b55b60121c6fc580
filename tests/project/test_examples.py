import importlib.util
import shutil

import pytest

from folders import ROOT
from sdpa_harness.results.runs import read_run

pytestmark = pytest.mark.slow
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


@needs_triton
def test_the_triton_example_conforms(program, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    done = program("pytest", "-p", "sdpa_harness.pytest_plugin", "-k", "misaligned or hkv and lk40", "--sdpa-out=out")
    assert done.returncode == 0, done.stdout
    assert sum(result.status == "pass" for result in read_run(tmp_path / "out").results) >= 3


@needs_triton
def test_the_triton_example_with_features_conforms(program, tmp_path):
    shutil.copy(ROOT / "examples/triton_features.py", tmp_path)
    cases = [
        "--case=fp16-b1-h2-lq9-lk70-d64-softcap:1.5-left5-right2-sinks-lse",
        "--case=fp16-b1-h2-lq1-lk70-d64-sinks-lse",
    ]
    done = program("sdpa_harness", "run", "--backend=triton_features:attention", "--guard=none", "--out=out", *cases)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [result.status for result in read_run(tmp_path / "out").results] == ["pass", "pass"]


def test_a_pretrained_model_generates_rightly_and_a_faulty_kernel_is_named_with_its_first_layer(cli, tmp_path):
    pytest.importorskip("transformers")
    shutil.copy(ROOT / "examples/generation.py", tmp_path)
    (tmp_path / "faulty.py").write_text(
        "import mine\n"
        "def attention(q, k, v, attn_mask=None, **options):\n"
        "    return mine.correct(q, k, v, attn_mask if q.shape[2] == k.shape[2] else None, **options)"
    )
    backends = ("--backend=default", "--backend=faulty:attention")
    done = cli("run", "--model=generation:left_padded", *backends, "--guard=none", "--out=out")
    if "raised OSError" in done.stderr:
        pytest.skip("the model cannot be downloaded here")
    right, wrong = read_run(tmp_path / "out").results
    assert (right.status, right.model.calls, wrong.status) == ("pass", 30 * 6, "fail")
    assert right.model.distance < 2 * right.model.math_distance < 0.2
    assert "in LlamaForCausalLM.model.layers.0.self_attn: out[0, " in done.stdout
