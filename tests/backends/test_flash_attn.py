"""The backends for the flash-attn package."""

import sys
from unittest import mock

import pytest
import torch

from builders import check_here, make_environment
from library_runs import SHIPPED, issues_reproduced, issues_seen, run_example
from mock_kernels import Kernels, behind_flash_attn
from sdpa_cases import Case
from sdpa_cases.facts import FACTS
from sdpa_harness.backends.fitting import nearest
from sdpa_harness.backends.loading import BUILT_IN, backends_for_suite
from sdpa_harness.libraries import flash_attn

CPU = torch.device("cpu")
BACKENDS = ["flash-attn", "flash-attn-varlen", "flash-attn-kvcache"]
ISSUES = [
    "flash-attn-ignores-left-window",
    "flash-attn-ignores-right-window",
    "flash-attn-ignores-softcap",
    "flash-attn-scales-the-key-mask",
    "flash-attn-empty-rows-have-lse-0",
    "flash-attn-dropout-has-a-fixed-seed",
    "flash-attn-dq-overflows-past-the-keys",
    "flash-attn-reads-grad-out-with-other-strides",
    "flash-attn-writes-dk-with-head-stride-of-k",
    "flash-attn-writes-past-dk",
    "flash-attn-writes-dv-with-strides-of-dk",
    "flash-attn-varlen-lse-is-transposed",
    "flash-attn-varlen-empty-request-writes-lse",
    "flash-attn-kvcache-ignores-block-table",
    "flash-attn-kvcache-reads-unused-slots",
    "flash-attn-kvcache-causal-hides-nan",
    "flash-attn-kvcache-lse-merges-dims",
    "flash-attn-kvcache-reads-past-its-splits",
]


@pytest.mark.slow
def test_the_harness_sees_each_issue_exactly_when_its_reproduction_fails(tmp_path):
    results = run_example("flash_attn.toml", BACKENDS, tmp_path)
    assert {result["kernel"] for result in results} == {"triton-interpreter"}
    assert {result["backend"] for result in results if result["status"] == "pass"} == set(BACKENDS)
    assert issues_seen(results) == issues_reproduced(ISSUES)


def test_they_run_only_when_named():
    assert not {name for suite in ("smoke", "decode", "features") for name in backends_for_suite(suite)} & set(BACKENDS)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_missing_package_or_another_triton_is_a_reason(backend, monkeypatch):
    monkeypatch.setattr(flash_attn, "find_spec", lambda name: None)
    assert "pip install --no-deps --no-build-isolation flash-attn" in BUILT_IN[backend].why_unavailable(CPU)
    assert BUILT_IN[backend].why_unavailable(torch.device("cuda")).startswith("needs flash_attn: pip install")
    monkeypatch.setattr(flash_attn, "find_spec", lambda name: True)
    monkeypatch.setattr(flash_attn, "_version", lambda name: "3.10.0")
    assert BUILT_IN[backend].why_unavailable(CPU).startswith("needs triton 3.9 on a CPU, and has 3.10.0")
    monkeypatch.setattr(flash_attn, "_version", {"triton": "3.9.0+git", "flash_attn": "2.8.4"}.get)
    assert BUILT_IN[backend].why_unavailable(CPU).startswith("needs flash_attn 2.8.3 on a CPU, and has 2.8.4")


@pytest.mark.parametrize(
    ("files", "lacking"),
    [
        ({"cute.py": ""}, "flash_attn.flash_attn_interface"),  # FlashAttention 4 installs only this.
        ({"flash_attn_interface.py": "import flash_attn_2_cuda"}, "flash_attn_2_cuda"),
        ({"flash_attn_interface.py": ""}, None),
    ],
)
def test_on_a_gpu_a_package_without_its_kernels_is_unavailable(files, lacking, monkeypatch, tmp_path):
    (tmp_path / "flash_attn").mkdir()
    for name, source in {"__init__.py": "", **files}.items():
        (tmp_path / "flash_attn" / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules, flash_attn_2_cuda=None):
        for name in ("flash_attn", "flash_attn.flash_attn_interface"):
            sys.modules.pop(name, None)
        reason = BUILT_IN["flash-attn"].why_unavailable(torch.device("cuda"))
    assert lacking in reason if lacking else reason is None


@pytest.mark.parametrize(("version", "applies"), [("2.8.3", True), ("2.8.3.post1", True), ("2.8.4", False)])
def test_the_triton_issues_do_not_cover_the_kernels_of_later_releases(version, applies):
    environment = make_environment(details={"flash_attn": version})
    assert {SHIPPED[name].applies_in(environment) for name in ISSUES} == {applies}


def test_a_case_is_fitted_to_one_head_dim():
    assert nearest(BUILT_IN["flash-attn"], Case.of(dtype="fp16", v_dim=8)) == Case.of(dtype="fp16")


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_a_paged_cache_is_passed_as_the_package_documents(backend, monkeypatch):
    """Only the compiled kernels read a block table, so mocks take their place."""
    behind_flash_attn(monkeypatch, Kernels())
    axes = {"dtype": "fp16", "requests": "3x300.0x4.1x9", "causal": True, "shuffled": True, "pad_tokens": 2}
    taken, refused = (check_here(backend, block=block, **axes) for block in (256, 16))
    assert (taken.status, taken.kernel, refused.status) == ("pass", "flash-attn", "unsupported")


@pytest.mark.parametrize(
    ("fact", "has_it", "lacks_it"),
    [
        ("grad_out_strides_differ", {"q_layout": "bshd"}, {"q_layout": "bshd", "grad_out_layout": "swapped"}),
        ("grad_out_strides_differ", {"grad_out_layout": "cache"}, {"q_layout": "cache"}),
        ("dk_head_stride_differs", {"k_layout": "cache"}, {"k_layout": "cache", "head_dim": 5}),
        ("dk_head_stride_differs", {"k_layout": "stride2"}, {"k_layout": "sbhd"}),
        ("dv_strides_differ", {"v_layout": "bshd"}, {"v_layout": "padded"}),
        ("more_queries_than_keys", {"kv_len": 16}, {"kv_len": 17}),
        ("request_without_keys", {"requests": "1x4.0x0"}, {"requests": "1x4.0x4"}),
    ],
)
def test_a_fact_that_known_issues_ask_about(fact, has_it, lacks_it):
    assert [FACTS[fact](Case.of(grads="qkv", **axes)) for axes in (has_it, lacks_it)] == [True, False]
