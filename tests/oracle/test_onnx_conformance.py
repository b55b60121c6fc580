"""Our reference against every case that onnx generates for Attention and RotaryEmbedding."""

import importlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from sdpa_cases.kinds import OnnxProblem
from sdpa_harness.oracle.budget import expect
from sdpa_harness.oracle.compare import compare
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.reference import Interpretation, Operands, rotate

onnx = pytest.importorskip("onnx")
for module in ("attention", "rotaryembedding"):
    importlib.import_module(f"onnx.backend.test.case.node.{module}")  # which generates them
CASES = [case for case in onnx.backend.test.case.node._NodeTestCases if "_expanded" not in case.name]
DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def of_operator(name):
    return [pytest.param(case, id=case.name) for case in CASES if case.model.graph.node[0].op_type == name]


def tensor(array):
    return torch.tensor(array.astype(np.float32)).bfloat16() if array.dtype.name == "bfloat16" else torch.tensor(array)


def unpacked(case):
    node, (inputs, outputs) = case.model.graph.node[0], case.data_sets[0]
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    names = filter(None, [*node.input, *node.output])
    return attributes, dict(zip(names, map(tensor, [*inputs, *outputs]), strict=True))


def by_head(x, heads):
    return x.unflatten(2, (heads, -1)).transpose(1, 2) if x.dim() == 3 else x


def test_no_case_is_left_out():
    assert len(of_operator("Attention")) + len(of_operator("RotaryEmbedding")) == len(CASES) >= 101


@pytest.mark.parametrize("case", of_operator("Attention"))
def test_attention(case, monkeypatch):
    attributes, tensors = unpacked(case)
    given = {name: by_head(tensors[name.upper()], attributes.get("kv_num_heads")) for name in "kv"}
    given["q"] = by_head(tensors["Q"], attributes.get("q_num_heads"))
    past = tensors["past_key"].shape[2] if "past_key" in tensors else 0
    for name, earlier in {"k": "past_key", "v": "past_value"}.items() if past else ():
        given[name] = torch.cat([tensors[earlier], given[name]], 2)
    (batch, heads, rows, features), (_, kv_heads, keys, v_dim) = given["q"].shape, given["v"].shape
    masking = {"causal": bool(attributes.get("is_causal"))}
    if (mask := tensors.get("attn_mask")) is not None:
        given["mask"] = F.pad(mask, (0, keys - mask.shape[-1]))
        masking = {
            "mask": "all",
            "mask_type": "bool" if mask.dtype == torch.bool else "additive",
            "mask_keys": mask.shape[-1] % keys,
            "and_causal": masking["causal"],
        }
    lengths = tensors["nonpad_kv_seqlen"].tolist() if "nonpad_kv_seqlen" in tensors else None
    problem = OnnxProblem(
        **{"batch": batch, "heads": heads, "kv_heads": kv_heads, "q_len": rows, "kv_len": keys},
        **{"head_dim": features, "v_dim": v_dim, "past": past, **masking},
        dtype=DTYPES[case.data_sets[0][0][0].dtype.name],
        scale=attributes.get("scale"),
        softcap=attributes.get("softcap", 0),
        left=attributes.get("left_window_size", -1),
        right=attributes.get("right_window_size", -1),
        offset="end" if lengths else "",
        scores=("raw", "capped", "masked", "weights")[attributes.get("qk_matmul_output_mode", 0)],
    )
    if lengths:
        monkeypatch.setattr(OnnxProblem, "key_lengths", lengths)
    ours = expect(Operands(problem, torch.device("cpu"), given), Interpretation(Conventions(unfused=True))).tensors
    for name in filter(None, case.model.graph.node[0].output):
        expected = ours[{"Y": "out", "qk_matmul_output": "scores"}.get(name, name)]
        assert compare(name, by_head(tensors[name], heads), expected).finding is None


@pytest.mark.parametrize("case", of_operator("RotaryEmbedding"))
def test_rotary_embedding(case):
    attributes, tensors = unpacked(case)
    x, theirs = (by_head(tensors[name], attributes.get("num_heads")) for name in ("input", "output"))
    cos, sin = (tensors[name][tensors.get("position_ids", ...)] for name in ("cos_cache", "sin_cache"))
    ours, _ = rotate(x, cos, sin, interleaved=bool(attributes.get("interleaved")))
    torch.testing.assert_close(ours, theirs)
