"""Dynamo has silent ways back to eager code, on which a user's compiled kernel would go untested."""

from contextlib import closing

import pytest

from sdpa_cases import Case
from sdpa_harness.checks.check import Check
from sdpa_harness.runner.worker import Worker
from sdpa_harness.targets import Target

WRONG_WHEN_COMPILED = """
import torch

@torch.compile(backend=lambda graph, _: lambda *args: [-out for out in graph(*args)], dynamic=False)
def attention(q, k, v):
    return torch.softmax(q @ k.mT * q.shape[-1] ** -0.5, -1) @ v
"""
KERNEL = Target("compiled_kernel:attention")


@pytest.fixture
def worker(tmp_path, monkeypatch):
    (tmp_path / "compiled_kernel.py").write_text(WRONG_WHEN_COMPILED)
    monkeypatch.chdir(tmp_path)
    with closing(Worker("cpu", threads=1, timeout=60)) as worker:
        yield worker


def test_it_stays_compiled_after_a_guards_cost_and_many_shapes(worker):
    guarded = Check(Case.of(v_layout="bshd"), KERNEL, Target("contiguous-qkv"))
    assert worker.measure_cost(guarded)
    assert {worker.run(Check(Case.of(q_len=length), KERNEL)).status for length in range(20, 30)} == {"fail"}
