"""Dynamo has silent ways back to eager code, on which a user's compiled kernel would go untested."""

import torch

from builders import check_here, setup_of
from sdpa_cases import Case
from sdpa_harness.checks.check import Check
from sdpa_harness.checks.cost import measure_cost
from sdpa_harness.targets import Target

WRONG_WHEN_COMPILED = """
import torch

@torch.compile(backend=lambda graph, _: lambda *args: [-out for out in graph(*args)], dynamic=False)
def attention(q, k, v):
    return torch.softmax(q @ k.mT * q.shape[-1] ** -0.5, -1) @ v
"""
KERNEL = "compiled_kernel:attention"


def test_it_stays_compiled_after_a_guards_cost_and_beyond_the_recompile_limit(tmp_path, monkeypatch):
    (tmp_path / "compiled_kernel.py").write_text(WRONG_WHEN_COMPILED)
    monkeypatch.syspath_prepend(tmp_path)
    guarded = Check(Case.of(v_layout="bshd"), Target(KERNEL), Target("contiguous-qkv"))
    assert measure_cost(setup_of(guarded), timed=False)
    with torch._dynamo.config.patch(cache_size_limit=1):
        assert check_here(KERNEL, q_len=20).status == "fail"
