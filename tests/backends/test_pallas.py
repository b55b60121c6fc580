"""The backends for JAX's Pallas kernels."""

import pytest
import torch

from library_runs import issues_reproduced, issues_seen, run_example
from sdpa_cases import Case
from sdpa_harness.backends.fitting import nearest
from sdpa_harness.backends.loading import BUILT_IN, backends_for_suite

BACKENDS = ["pallas", "pallas-tpu", "pallas-splash"]
ISSUES = ["pallas-causal-reads-past-the-keys", "pallas-splash-sinks-gradient-in-half"]


@pytest.mark.slow
def test_the_harness_sees_each_issue_exactly_when_its_reproduction_fails(tmp_path):
    results = run_example("pallas.toml", BACKENDS, tmp_path)
    assert {result["kernel"] for result in results} == {"pallas-interpreter"}
    assert {result["backend"] for result in results if result["status"] == "pass"} == set(BACKENDS)
    assert issues_seen(results) == issues_reproduced(ISSUES)


def test_they_run_only_when_named():
    assert not {name for suite in ("smoke", "compiled", "features") for name in backends_for_suite(suite)} & set(
        BACKENDS
    )


def test_the_kernels_for_a_tpu_are_unavailable_on_a_gpu():
    assert all(BUILT_IN[name].why_unavailable(torch.device("cuda")) for name in BACKENDS[1:])


@pytest.mark.parametrize(
    ("backend", "grads", "lengths"),
    [("pallas", "", (32, 256)), ("pallas", "qkv", (256, 256)), ("pallas-tpu", "qkv", (128, 256))],
)
def test_lengths_are_fitted_to_whole_blocks(backend, grads, lengths):
    problem = nearest(BUILT_IN[backend], Case.of(q_len=17, kv_len=130, grads=grads)).problem
    assert (problem.q_len, problem.kv_len) == lengths
