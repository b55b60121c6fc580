"""Tests the backends that come from diffusers' and transformers' registries, in the test's own process."""

import functools
import pkgutil
import re
import sys

import pytest
import torch
import torch.nn.functional as F

from builders import check_here, make_environment, make_result, setup_of
from sdpa_cases import Case
from sdpa_harness.backends import loading
from sdpa_harness.backends.loading import load_backend
from sdpa_harness.checks.check import Check
from sdpa_harness.checks.pipeline import run_check
from sdpa_harness.errors import UsageError
from sdpa_harness.libraries import registries, standalone_sources
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.origins import EVERY_BACKEND, REGISTRIES, origin_of
from sdpa_harness.results.known_issues import load_known_issues, mark_known
from sdpa_harness.targets import Target

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
SMALL = "b2-h3-lq9-lk21-d16"
SQUARE = "b2-h3-lq21-lk21-d16"
SHIPPED = {issue.id: issue for issue in load_known_issues()}
TRIGGERS = {
    "diffusers-flex-ignores-causal": f"fp32-{SQUARE}-causal",
    "diffusers-flex-ignores-dropout": f"fp32-{SQUARE}-dropout:0.5",
    "diffusers-flex-key-mask-hides-queries": f"fp32-{SQUARE}-mask:holes-mshape:1k",
    "diffusers-flex-2d-mask-raises": f"fp32-{SQUARE}-mask:holes-mshape:qk",
    "diffusers-npu-inverts-additive-masks": f"fp16-{SMALL}-mask:padding-mtype:additive-mshape:bh1k-fill:-1e4",
    "diffusers-npu-ignores-causal": f"fp16-{SMALL}-causal",
    "transformers-paged-eager-fp64-softmax-in-fp32": f"fp64-{SMALL}",
}


@pytest.fixture(autouse=True)
def libraries():
    """Skips without the libraries, and keeps what a test registers or pretends from the next test."""
    yield {name: pytest.importorskip(name).__version__ for name in REGISTRIES}
    load_backend.cache_clear()
    registries._load_adapter.cache_clear()


def check(backend, case_id):
    return run_check(setup_of(Check(Case.from_id(case_id), Target(backend))))


def pretend_it_is_available(monkeypatch, backend):
    monkeypatch.setattr(load_backend(Target(backend)), "why_unavailable", lambda device: None)


@pytest.fixture
def stand_in_npu(monkeypatch):
    """Puts SDPA in the place of Ascend's kernel, behind diffusers' own glue."""

    def fusion(q, k, v, heads, *, input_layout, scale, atten_mask=None, **options):
        q, k, v = (each.transpose(1, 2) if input_layout == "BSND" else each for each in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, None if atten_mask is None else ~atten_mask, scale=scale)
        return [out.transpose(1, 2) if input_layout == "BSND" else out]

    monkeypatch.setattr("diffusers.models.attention_dispatch.npu_fusion_attention", fusion)
    monkeypatch.setattr("diffusers.models.attention_dispatch._CAN_USE_NPU_ATTN", True)
    pretend_it_is_available(monkeypatch, "diffusers-_native_npu")


@pytest.mark.parametrize("issue_id", TRIGGERS)
def test_the_harness_sees_an_issue_exactly_when_the_plain_library_does(issue_id, libraries, stand_in_npu):
    issue, environment = SHIPPED[issue_id], make_environment(torch=torch.__version__, details=libraries)
    if not issue.applies_in(environment):
        pytest.skip(f"needs {issue.libraries}")
    result = check(issue.backends[0], TRIGGERS[issue_id])
    if result.status == "unsupported":
        pytest.skip(result.reason)
    mark_known(result, [each for each in SHIPPED.values() if each.applies_in(environment)])
    try:
        exec(issue.reproduction, {})
    except AssertionError:
        assert result.known == issue_id
    else:
        assert result.status == "pass"


def test_the_stand_in_npu_is_right_with_a_bool_mask(stand_in_npu):
    pytest.importorskip("diffusers", minversion="0.43")
    assert check("diffusers-_native_npu", f"fp16-{SMALL}-mask:padding-mshape:bh1k").status == "pass"


@pytest.mark.parametrize(
    ("backend", "case_id", "kernel"),
    [
        ("diffusers-native", f"fp32-{SMALL}-mask:holes-grad:qkv-v:cache", "cpu"),
        ("diffusers-native", f"fp32-{SMALL}-causal-v:stride2", "math"),
        ("diffusers-_native_math", f"bf16-{SMALL}-dropout:0.25", "math"),
        ("diffusers-_native_flash", f"fp16-{SMALL}-causal-scale:0.5", "cpu"),
        ("transformers-sdpa", f"fp32-{SMALL}-causal-grad:qkv", "cpu"),
        ("transformers-sdpa", f"fp32-{SQUARE}-causal", "cpu"),
        ("transformers-sdpa", "fp32-b2-h4-hkv2-lq1-lk21-d16-mask:padding-mshape:b11k", "cpu"),
        ("transformers-sdpa", f"fp32-{SMALL}-mask:holes-mshape:b1qk-andcausal-left4", "cpu"),
        ("transformers-sdpa", f"fp32-{SMALL}-left3-right3", "cpu"),
    ],
)
def test_a_right_entry_passes_and_its_kernel_is_recorded(backend, case_id, kernel):
    result = check(backend, case_id)
    assert (result.status, result.kernel) == ("pass", kernel), result


@pytest.mark.parametrize(
    ("backend", "case_id", "reason"),
    [
        ("diffusers-native", f"fp32-{SMALL}-mask:holes-mshape:hqk", "3-D mask"),
        ("diffusers-native", f"fp32-{SMALL}-mask:holes-mshape:q1", "along the keys"),
        ("diffusers-native", "fp32-b2-h3-lq2-lk21-d16-mask:holes-mshape:qk", "as (batch, keys)"),
        ("diffusers-_native_flash", f"fp32-{SMALL}", "dtype fp32"),
        ("diffusers-_native_flash", f"fp16-{SMALL}-v:stride2", "stride"),
        ("diffusers-_native_flash", f"fp16-{SMALL}-mask:holes", "`attn_mask` is not supported"),
        ("transformers-sdpa", f"fp32-{SMALL}-softcap:2", "has no softcap"),
        ("transformers-sdpa", f"fp32-{SMALL}-left3-right1", "the same on both sides"),
        ("transformers-sdpa", f"fp32-{SMALL}-mask:dead_rows-mtype:additive-left3-right0", "bias hides no key"),
        ("transformers-flex_attention", f"fp32-{SMALL}-dropout:0.25", "does not support `dropout`"),
        ("transformers-flex_attention", f"fp32-{SMALL}-mask:holes", "the same for all heads"),
    ],
)
def test_a_call_outside_the_contract_is_declined(backend, case_id, reason):
    pytest.importorskip("diffusers", minversion="0.43")
    result = check(backend, case_id)
    assert (result.status, reason in (result.reason or "")) == ("unsupported", True), result


def test_transformers_flex_gets_a_block_mask_and_a_softcap(monkeypatch):
    flex = pytest.importorskip("torch.nn.attention.flex_attention")

    # Compiling would take a minute, and is not what this tests.
    def uncompiled(function, *args, training=False, _compile=False, **options):
        return function(*args, **options)

    attention, masks = (functools.partial(uncompiled, each) for each in (flex.flex_attention, flex.create_block_mask))
    monkeypatch.setattr("transformers.integrations.flex_attention.compile_friendly_flex_attention", attention)
    monkeypatch.setattr("transformers.masking_utils.create_block_mask", masks)
    result = check("transformers-flex_attention", f"fp32-{SMALL}-mask:holes-mshape:b1qk-andcausal-softcap:2-left4")
    assert result.status == "pass", result


def test_every_entry_is_listed_with_its_reason_and_nothing_is_downloaded(monkeypatch):
    from diffusers.models import attention_dispatch
    from transformers import AttentionInterface

    monkeypatch.setattr(attention_dispatch, "_maybe_download_kernel_for_backend", pytest.fail, raising=False)
    listed = loading.backends_for_suite(EVERY_BACKEND)
    reasons = {name: each.why_unavailable(CPU) for name, each in listed.items() if name not in loading.BUILT_IN}
    assert reasons.keys() == {
        *(f"diffusers-{name.value}" for name in attention_dispatch._AttentionBackendRegistry.list_backends()),
        *(f"transformers-{name}" for name in AttentionInterface()),
    }
    assert (reasons["diffusers-native"], reasons["transformers-sdpa"]) == (None, None)
    assert re.match("needs an Ascend NPU.*torch_npu", reasons["diffusers-_native_npu"])
    assert all(reason for name, reason in reasons.items() if re.search("hub|sage|xformers|flash_attention", name))
    assert listed["diffusers-flash"].support.conventions == Conventions(causal="bottom_right")
    assert listed["diffusers-_sage_qk_int8_pv_fp16_cuda"].support.conventions == Conventions(precision="int8")


def test_without_its_library_an_entry_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    for backend in (
        load_backend(Target("diffusers-native")),
        loading.backends_for_suite(EVERY_BACKEND)["diffusers-NAME"],
    ):
        assert backend.why_unavailable(CPU) == "needs diffusers: pip install 'sdpa-harness[models]'"


@pytest.mark.parametrize(
    ("name", "choice"), [("diffusers-natve", "diffusers-native"), ("difusers-flex", "diffusers-NAME")]
)
def test_a_misspelt_name_gets_the_choices(name, choice):
    with pytest.raises(UsageError, match=f"unknown backend '{name}'; choose from .*{choice}"):
        load_backend(Target(name))


def test_an_entry_that_a_users_module_registers_is_checked(monkeypatch, tmp_path):
    from transformers import AttentionInterface

    (tmp_path / "my_entry.py").write_text(
        "import torch, transformers\n"
        "def forgetful(module, q, k, v, mask, **options):\n"
        "    return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2), None\n"
        "transformers.AttentionInterface.register('mine', forgetful)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(AttentionInterface, "_global_mapping", dict(AttentionInterface._global_mapping))
    monkeypatch.setenv(registries.PLUGINS, "my_entry")
    assert [check_here("transformers-mine", causal=causal).status for causal in (False, True)] == ["pass", "fail"]
    assert "models give it no mask" in check_here("transformers-mine", mask="holes").reason
    monkeypatch.setenv(registries.PLUGINS, "my_entry,no_such_module")
    with pytest.raises(UsageError, match="cannot import no_such_module"):
        load_backend(Target("transformers-sdpa"))


def test_a_run_that_names_no_entry_imports_neither_library(cli, tmp_path):
    for library in REGISTRIES:
        (tmp_path / f"{library}.py").write_text("import os; os._exit(9)")
    done = cli("run", "--backend=math", "--guard=none", "--jobs=1", f"--case=fp32-{SMALL}")
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_entry_has_the_issues_of_the_kernel_that_it_reached():
    result = check("diffusers-native", "fp32-b2-h3-lq32-lk32-d16-causal-scale:-0.5")
    mark_known(result, list(SHIPPED.values()))
    assert result.status == "pass" or result.known == "cpu-causal-nonpositive-scale"
    for backend, kernel in (("diffusers-native", "math"), ("diffusers-flex", "cpu")):
        other = make_result("fail", result.case, backend, kind="nonfinite", kernel=kernel)
        mark_known(other, list(SHIPPED.values()))
        assert not other.known


def test_a_known_issues_name_is_checked_in_a_run_that_uses_its_registry(tmp_path):
    issue = 'schema = 1\n[[issue]]\nid = "mine"\nexplanation = ""\nfindings = ["mismatch"]\nbackends = ["diffusers-{}"]'
    (path := tmp_path / "own.toml").write_text(issue.format("flex"))
    assert load_known_issues([path], loading.known_names(["diffusers-native"]))[-1].id == "mine"
    path.write_text(issue.format("flx"))
    assert load_known_issues([path], loading.known_names(["math"]))[-1].id == "mine"
    with pytest.raises(UsageError, match="unknown backend 'diffusers-flx'"):
        load_known_issues([path], loading.known_names(["diffusers-native"]))


@pytest.mark.parametrize("backend", ["diffusers-native", "transformers-sdpa"])
def test_a_reproduction_reaches_the_entry_through_a_copy_of_the_adapter(monkeypatch, tmp_path, backend):
    function, files = standalone_sources(load_backend(Target(backend)).function_name)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    attention = functools.partial(pkgutil.resolve_name(function), entry=origin_of(backend).entry)
    q, k, v = torch.randn(3, 1, 2, 5, 8)
    torch.testing.assert_close(attention(q, k, v), F.scaled_dot_product_attention(q, k, v))
