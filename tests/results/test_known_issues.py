import functools
import json
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch

from builders import make_environment, make_result, make_run, review
from folders import TESTS
from sdpa_cases import Case
from sdpa_harness.backends.environment import describe_environment
from sdpa_harness.backends.loading import BUILT_IN
from sdpa_harness.checks.check import Check
from sdpa_harness.errors import UsageError
from sdpa_harness.origins import origin_of
from sdpa_harness.results.known_issues import load_known_issues, mark_known
from sdpa_harness.results.records import Finding
from sdpa_harness.runner.worker import Worker
from sdpa_harness.targets import Target

SHIPPED = {issue.id: issue for issue in load_known_issues()}
TRIGGERS = {
    "cpu-padding-row-gradients": "fp32-b2-h3-lq17-lk40-d16-mask:dead_rows-mtype:additive-fill:-1e9-grad:qkv",
    "cpu-fp64-with-fp32-mask": "fp64-b2-h3-lq17-lk40-d16-mask:holes-mtype:fp32",
    "cpu-causal-nonpositive-scale": "fp32-b2-h3-lq32-lk32-d16-causal-scale:-0.5",
    "cpu-nan-lost-in-short-rows": "fp32-b2-h3-lq17-lk3-d16",
    "cpu-query-strides-tie": "fp32-b2-h3-lq5-lk20-d16-q:60x20x1x1",
    "cpu-sliding-rows-raise-in-backward": "bf16-b2-h3-lq17-lk40-d16-grad:qkv-k:overlapping",
    "cpu-accepts-unequal-kv-lengths": "fp32-b2-h3-lq17-lk40-d16-invalid:short_v",
    "zero-key-heads-crash": "fp32-b2-h3-lq17-lk40-d16-invalid:no_kv_heads",
    "cpu-accepts-mask-with-causal": "fp32-b2-h3-lq17-lk40-d16-mask:holes-invalid:causal_mask",
    "cpu-1d-mask-raises": "fp32-b2-h3-lq17-lk40-d16-mask:holes-mshape:k",
    "cpu-mask-key-dim-1": "fp32-b2-h3-lq17-lk40-d16-mask:all-mtype:additive-mshape:11q1",
    "empty-rows-give-nan": "fp32-b2-h3-lq17-lk40-d16-mask:dead_rows",
    "cpu-nan-lost-in-long-rows": "bf16-b1-h2-lq5-lk600-d128-grad:qkv",
    "math-computes-in-half": "fp16-b2-h3-lq17-lk40-d16-values:overflow-v:stride2",
    "math-func-raises-on-fp32-mask": "fp16-b2-h3-lq17-lk40-d16-mask:holes-mtype:fp32-grad:q-autograd:func-v:stride2",
    "cpu-overlapping-rows-in-half": "fp16-b2-h3-lq17-lk72-d16-values:overflow-k:overlapping",
}
SMALL = "fp32-b2-h3-lq9-lk21-d16"
LIBRARY_TRIGGERS = {
    "multi-head-empty-rows-give-nan": "fp32-b2-h3-lq17-lk40-d16-mask:dead_rows",
    "onnx-torch-softcap-leaks": f"{SMALL}-causal-softcap:2",
    "onnx-torch-causal-ignores-past": f"{SMALL}-causal-past12",
    "onnx-torch-scores-modes-swapped": f"{SMALL}-causal-scores:capped",
    "onnx-torch-empty-rows-give-nan": f"{SMALL}-mask:dead_rows-mtype:additive",
    "onnx-torch-causal-with-mask-raises": f"{SMALL}-mask:holes-mtype:additive-andcausal",
    "onnx-torch-1d-mask-raises": f"{SMALL}-mask:holes-mshape:k",
    "onnx-torch-causal-zero-scale": f"{SMALL}-causal-scale:0",
    "onnx-torch-nan-lost-in-short-rows": "fp32-b2-h3-lq9-lk3-d16",
    "onnx-torch-traced-shape": f"{SMALL}-dv8",
    "onnx-negative-scale": f"{SMALL}-scale:-0.25",
    "onnx-reference-causal-with-key-mask": f"{SMALL}-mask:padding-mshape:b11k-andcausal",
    "onnx-reference-raw-scores-capped": f"{SMALL}-softcap:2-scores:raw",
    "onnxruntime-refuses-mask-without-rows": f"{SMALL}-mask:padding-mshape:b11k",
    "onnxruntime-refuses-short-mask": f"{SMALL}-mask:holes-mkeys16",
    "onnxruntime-refuses-zero-scale": f"{SMALL}-scale:0",
    "onnxruntime-fp64-default-scale": "fp64-b2-h3-lq9-lk21-d24",
    "inductor-fuses-permuted-keys": "fp32-b1-h8-lq8-lk8-d16-k:bshd",
    "flex-cpu-loses-nan": "fp32-b2-h2-lq130-lk200-d16",
    "flex-cpu-reads-past-the-keys": "fp32-b1-h2-lq8-lk8-d16",
    "nested-math-computes-in-half": "fp16-b2-h3-lq1-lk20-d16-values:overflow-requests:1x20.1x9",
    "xla-fp16-raises-under-jit": "fp16-b2-h3-lq9-lk21-d16",
    "xla-fp64-softmax-in-fp32": "fp64-b2-h3-lq9-lk21-d16",
    "xla-empty-rows-give-nan": f"{SMALL}-mask:dead_rows-mtype:additive",
}
GPU_TRIGGERS = {
    "efficient-mask-key-dim-1-raises": f"{SMALL}-mask:all-mtype:additive-mshape:q1",
    "efficient-fp32-mask-raises": "fp16-b2-h3-lq9-lk21-d16-mask:holes-mtype:fp32",
    "efficient-unaligned-input-raises": f"{SMALL}-k:odd_rows",
    "efficient-mask-only-gradient-raises": f"{SMALL}-mask:holes-mtype:additive-grad:m",
    "efficient-mask-only-gradient-faults": "fp32-b1-h1-lq9-lk21-d16-mask:holes-mtype:additive-grad:m",
    "efficient-saved-mask-loses-padding": f"{SMALL}-mask:holes-mtype:additive-grad:qkv-autograd:save_on_cpu",
    "efficient-misaligned-v-faults": f"{SMALL}-v:odd_rows",
    "efficient-misaligned-batch-stride-faults": "fp32-b2-h1-lq2-lk8-d8-q:17x16x8x1",
    "efficient-misaligned-address-faults": f"{SMALL}-mask:holes-mtype:additive-m:padded+1",
    "efficient-saved-output-strides": "fp16-b2-h3-lq9-lk21-d16-grad:qkv-autograd:save_on_cpu",
    "efficient-lone-last-row": "fp32-b2-h3-lq65-lk99-d16-causal-krep:h-vrep:h-k:expanded-v:expanded",
    "flash-misaligned-input-faults": "fp16-b2-h3-lq9-lk21-d16-k:misaligned",
    "flash-nonpositive-scale": "fp16-b2-h3-lq9-lk21-d16-scale:-0.5-dropout:0.25-grad:qkv",
    "cudnn-misaligned-input": "fp16-b2-h3-lq9-lk21-d16-q:misaligned",
    "cudnn-misaligned-grad-out": "fp16-b2-h3-lq9-lk21-d16-grad:qkv-do:misaligned",
    "cudnn-fp32-mask-read-as-half": "fp16-b2-h3-lq9-lk21-d16-mask:holes-mtype:fp32",
    "cudnn-half-tile-gives-nan-dq": "bf16-b1-h2-lq64-lk64-d64-values:negative-mask:all-mshape:b1qk-grad:qkv",
    "flash-head-dim-1-raises": "fp16-b2-h4-lq9-lk9-d1-q:36x1x4x4",
    "gpu-padding-row-gradients": f"{SMALL}-mask:dead_rows-mtype:additive-fill:-1e9-grad:qkv",
    "gpu-accepts-mask-with-causal": f"{SMALL}-mask:holes-invalid:causal_mask",
    "cudnn-1d-mask-raises": "fp16-b2-h3-lq9-lk21-d16-mask:holes-mshape:k",
    "gpu-zero-key-heads-crash": "fp16-b2-h3-lq9-lk21-d16-invalid:no_kv_heads",
    "cudnn-bool-mask-fill-is-finite": "fp16-b2-h3-lq9-lk21-d16-mask:dead_rows",
    "cudnn-bool-mask-leaks-large-scores": "fp16-b2-h3-lq21-lk21-d16-values:overflow-mask:lower",
}
ROCM_TRIGGERS = {
    "rocm-value-row-stride": "fp16-b1-h1-lq20-lk400-d16-v:padded",
    "rocm-mask-rounded-in-forward": "fp16-b1-h1-lq20-lk40-d16-mask:one_dead_row-mtype:additive-fill:-1e4-grad:qkv",
    "rocm-padding-row-gradients": f"{SMALL}-mask:one_dead_row-mtype:additive-fill:-1e9-grad:qkv",
    "rocm-negative-scale-gradients": "bf16-b1-h1-lq20-lk40-d16-scale:-0.5-grad:qkv",
    "rocm-zero-scale-with-mask": "fp16-b1-h1-lq20-lk40-d16-scale:0-mask:all-grad:qkv",
    "rocm-mask-key-dim-1": f"{SMALL}-mask:holes-mtype:additive-mshape:q1",
}
OWN_ISSUE = """
schema = 1
[[issue]]
id = "mine"
explanation = "Ours."
backends = ["mine:kernel"]
findings = ["mismatch"]
torch = ">=2.13,<2.14"
case = { dtype = ["fp32"], kv_len = { min = 4 } }
"""


def known(result, issues=None):
    mark_known(result, issues or list(SHIPPED.values()))
    return result.known


def test_every_shipped_issue_has_a_reproduction_without_our_code_and_a_test():
    tests = "".join(path.read_text() for path in TESTS.rglob("test_*.py"))
    assert [name for name in SHIPPED if f'"{name}"' not in tests] == []
    assert [name for name, issue in SHIPPED.items() if "sdpa_harness" in (issue.reproduction or "sdpa_harness")] == []


def test_shipped_issues_name_built_in_backends_and_load_alike_each_time():
    names = {name for issue in SHIPPED.values() for name in issue.backends}
    assert {name for name in names if not origin_of(name).registry} <= BUILT_IN.keys()
    assert load_known_issues() == list(SHIPPED.values())


@pytest.fixture(scope="module")
def worker():
    with closing(Worker("cpu", threads=1, timeout=60)) as worker:
        yield worker


# A reproduction draws its own inputs, and must give one answer whatever it draws.
DRAWS = 12
REDRAW = f"""
import json, sys, torch

for script in json.load(sys.stdin):
    failures, names = 0, {{}}
    for seed in range({DRAWS}):
        torch.manual_seed(seed)
        try:
            exec(script, names)
        except AssertionError:
            failures += 1
    print("failures:", failures, flush=True)
"""


@functools.cache
def failures_of_reproductions(names):
    """Returns in how many draws each one fails. They share a process. A crash counts for all draws of one."""
    counts = []
    while len(counts) < len(names):
        scripts = json.dumps([SHIPPED[name].reproduction for name in names[len(counts) :]])
        done = subprocess.run([sys.executable, "-c", REDRAW], input=scripts, capture_output=True, text=True)
        assert done.returncode <= 0, done.stderr
        counts += map(int, re.findall(r"^failures: (\d+)$", done.stdout, re.MULTILINE))
        if done.returncode:
            counts.append(DRAWS)
    return dict(zip(names, counts, strict=False))


def require_agreement(issue_id, result, sharing_a_process):
    issues = [issue for issue in SHIPPED.values() if issue.applies_in(describe_environment(torch.device("cpu")))]
    assert known(result, issues) or result.status == "pass"
    is_seen = issue_id in {finding.known for finding in result.findings}
    assert failures_of_reproductions(tuple(sharing_a_process))[issue_id] == (DRAWS if is_seen else 0)


@pytest.mark.parametrize("issue_id", TRIGGERS)
def test_the_harness_sees_an_issue_exactly_when_plain_torch_does(issue_id, worker):
    require_agreement(issue_id, worker.run(Check(Case.from_id(TRIGGERS[issue_id]), Target("default"))), TRIGGERS)


@pytest.mark.slow
@pytest.mark.parametrize("issue_id", LIBRARY_TRIGGERS)
def test_the_harness_sees_a_librarys_issue_exactly_when_its_reproduction_does(issue_id, worker):
    backend = SHIPPED[issue_id].backends[0]
    result = worker.run(Check(Case.from_id(LIBRARY_TRIGGERS[issue_id]), Target(backend)))
    if (result.reason or "").startswith("needs"):
        pytest.skip(result.reason)
    require_agreement(issue_id, result, [name for name in LIBRARY_TRIGGERS if SHIPPED[name].backends[0] == backend])


@pytest.fixture(scope="module")
def gpu_worker():
    with closing(Worker("cuda", threads=1, timeout=60)) as worker:
        yield worker


# It imports torch once, and runs each script in a fork, since a fault may end the context or the process.
RUN_APART = """
import json, os, sys, traceback, torch

for script in json.load(sys.stdin):
    if not os.fork():
        try:
            exec(script, {})
        except BaseException as error:
            traceback.print_exc()
            os._exit(1 if isinstance(error, AssertionError) else 2)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.fixture(scope="module")
def gpu_reproductions():
    """The exit code of each reproduction that is written for this GPU's platform."""
    names = list(ROCM_TRIGGERS if torch.version.hip else GPU_TRIGGERS)
    scripts = json.dumps([SHIPPED[name].reproduction for name in names])
    codes = subprocess.check_output([sys.executable, "-c", RUN_APART], input=scripts, text=True).split()
    return dict(zip(names, map(int, codes), strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("issue_id", GPU_TRIGGERS | ROCM_TRIGGERS)
def test_on_a_gpu_the_harness_sees_an_issue_exactly_when_plain_torch_does(issue_id, gpu_reproductions, gpu_worker):
    if issue_id not in gpu_reproductions:
        pytest.skip("it is a fault of another platform")
    case, backend = (GPU_TRIGGERS | ROCM_TRIGGERS)[issue_id], SHIPPED[issue_id].backends[0]
    result = gpu_worker.run(Check(Case.from_id(case), Target(backend)))
    if result.status == "unsupported":
        pytest.skip(result.reason)
    issues = [issue for issue in SHIPPED.values() if issue.applies_in(describe_environment(torch.device("cuda")))]
    assert known(result, issues) or result.status == "pass"
    assert gpu_reproductions[issue_id] <= 1
    assert (issue_id in {finding.known for finding in result.findings}) == bool(gpu_reproductions[issue_id])


@pytest.mark.parametrize(
    ("platform", "kernels", "applying"),
    [
        ("rocm-gfx942", "AOTriton 0.10.0", set(ROCM_TRIGGERS)),
        ("rocm-gfx942", "AOTriton 0.13.0", set(ROCM_TRIGGERS) - {"rocm-value-row-stride"}),
        ("rocm-gfx1100", "AOTriton", set(ROCM_TRIGGERS) - {"rocm-value-row-stride"}),
        ("rocm-gfx942-ck", "CK", set()),
    ],
)
def test_rocms_issues_hold_for_the_kernels_that_have_them(platform, kernels, applying):
    environment = make_environment(platform=platform, details={"kernels": kernels})
    issues = [issue for issue in SHIPPED.values() if issue.applies_in(environment)]
    for name, case in ROCM_TRIGGERS.items():
        symptom = SHIPPED[name].symptoms[0]
        tensor = symptom.tensors[0] if symptom.tensors else "out"
        result = make_result("fail", case, backend="default", kernel="efficient", kind=symptom.kind, tensor=tensor)
        assert known(result, issues) == (name if name in applying else None)


@pytest.mark.parametrize(
    ("issue", "removing", "leaving"),
    [
        ("cudnn-misaligned-input", "align-qkv", "contiguous-qkv"),
        ("cudnn-misaligned-input", "fold-scale+align-qkv", "mine:guard"),
        ("cudnn-fp32-mask-read-as-half", "cast-mask", "align-mask"),
        ("efficient-lone-last-row", "contiguous-qkv", "align-qkv"),
        ("efficient-saved-output-strides", "keep-saved-strides", "contiguous-qkv"),
        ("flash-nonpositive-scale", "fold-scale", "repeat-kv"),
    ],
)
def test_an_issue_covers_nothing_under_a_guard_that_removes_its_trigger(issue, removing, leaving):
    backend = SHIPPED[issue].backends[0]
    results = (make_result("fail", GPU_TRIGGERS[issue], backend, each, kernel=backend) for each in (removing, leaving))
    assert [SHIPPED[issue].covers(result) for result in results] == [False, True]


def test_a_finding_can_have_tensors_and_a_message_of_its_own(tmp_path):
    findings = '["nonfinite", { kind = "mismatch", tensors = ["dv"] }, { kind = "crash", message = "illegal" }]'
    (path := tmp_path / "own.toml").write_text(OWN_ISSUE.replace('["mismatch"]', f'{findings}\ntensors = ["dq"]'))
    issue = load_known_issues([path])[-1]
    explained = [Finding("nonfinite", "", "dq"), Finding("mismatch", "", "dv"), Finding("crash", "an illegal access")]
    others = [Finding("nonfinite", "", "dv"), Finding("mismatch", "", "dq"), Finding("crash", "signal 11")]
    assert [issue.explains(each) for each in (*explained, *others)] == [True] * 3 + [False] * 3


def test_an_issue_matches_no_other_backend_kernel_case_or_kind():
    matching = {"status": "fail", "case": TRIGGERS["cpu-fp64-with-fp32-mask"], "backend": "default", "kernel": "cpu"}
    assert known(make_result(**matching))
    for change in (
        {"backend": "mine:kernel"},
        {"kernel": "math"},
        {"case": matching["case"].replace("lk40", "lk7")},
        {"status": "crash", "kind": "crash"},
    ):
        assert not known(make_result(**{**matching, **change}))


def test_one_unexplained_finding_keeps_a_result_unknown():
    result = make_result(
        "fail", TRIGGERS["cpu-padding-row-gradients"], kind="lost_normalizer", tensor="dv", kernel="cpu"
    )
    result.findings.append(Finding("mismatch", "wrong", tensor="dq"))
    assert known(result) is None
    assert [finding.known for finding in result.findings] == ["cpu-padding-row-gradients", None]


@pytest.mark.parametrize(
    ("before", "now", "looks_fixed"),
    [("fail", "pass", True), ("pass", "pass", False), ("fail", "unsupported", False), ("fail", "out_of_memory", False)],
)
def test_an_issue_looks_fixed_only_if_each_check_that_it_failed_now_passes(before, now, looks_fixed):
    cases = [Case.of(q_len=rows).id for rows in (3, 4)]
    old = [make_result(before, case, known="theirs" if before == "fail" else None) for case in cases]
    summary = review(make_run(make_result(case=cases[0]), make_result(now, cases[1])), old).sections
    assert ("theirs: looks fixed" in str(summary)) == looks_fixed


def test_a_users_own_issue_holds_for_its_versions(tmp_path):
    (path := tmp_path / "own.toml").write_text(OWN_ISSUE, encoding="utf-8-sig", newline="\r\n")
    issue = load_known_issues([path])[-1]
    assert known(make_result("fail", backend="mine:kernel"), [issue]) == "mine"
    versions = ["2.12.1", "2.13.0.dev20260101+rocm7.0", "2.13.0a0+git1234", "2.14.0"]
    assert [issue.applies_in(make_environment(torch=version)) for version in versions] == [False, True, True, False]


def test_none_leaves_out_the_issues_that_ship(tmp_path):
    (path := tmp_path / "own.toml").write_text(OWN_ISSUE)
    assert [issue.id for issue in load_known_issues([Path("none"), path])] == ["mine"]


def test_an_issue_can_name_a_librarys_versions_and_words_of_the_message(tmp_path):
    (path := tmp_path / "own.toml").write_text(f'{OWN_ISSUE}message = "wrong"\nlibraries = {{ jax = "<0.11" }}')
    issue = load_known_issues([path])[-1]
    found = ({"jax": "0.10.2"}, {"jax": "0.11"}, {})
    assert [issue.applies_in(make_environment(details=details)) for details in found] == [True, False, False]
    assert [issue.explains(Finding("mismatch", text)) for text in ("it is wrong", "it is off")] == [True, False]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("schema = 1", "", "missing required field `schema`"),
        ("schema = 1", "schema = 2", "has schema 2"),
        ("backends", "backend", "unknown field `backend`"),
        ('"mismatch"', '"wrong"', "choose from mismatch"),
        ('"mismatch"', '{ kind = "wrong" }', "choose from mismatch"),
        ('"mismatch"', '{ kind = "mismatch", tensor = "dq" }', "unknown field `tensor`"),
        ("dtype", "type", "choose from dtype"),
        ('"fp32"', '"int8"', "choose from fp16"),
        ('"mine:kernel"', '"flsh"', "unknown backend 'flsh'"),
        ("findings =", 'tensors = ["output"]\nfindings =', "unknown tensor 'output'"),
        ("findings =", 'kernels = ["flsh"]\nfindings =', "unknown kernel 'flsh'"),
        ("findings =", 'statuses = ["fail"]\nfindings =', "unknown field `statuses`"),
        ('dtype = ["fp32"]', 'causal = ["false"]', "causal takes true or false"),
        ('dtype = ["fp32"]', "q_len = { min = 9, max = 3 }", "above its max"),
        ('["fp32"]', "[]", "at least one value"),
        ('dtype = ["fp32"]', 'gqa = ["yes"]', "gqa takes true or false"),
        ('dtype = ["fp32"]', "gqa = { min = 1 }", "since it is no number"),
        ("findings =", 'where = "gqa=true and kv_len"\nfindings =', "a condition is AXIS=VALUES"),
        ('["fp32"]', "[" * 5000 + "]" * 5000, "nested too deeply"),
        (">=2.13,<2.14", "2.13", "Invalid specifier"),
        ('"Ours."', "Ours.", "line 5"),
        ('"mine"', '"cpu-fp64-with-fp32-mask"', "already a known issue"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, old, new, message):
    (path := tmp_path / "own.toml").write_text(OWN_ISSUE.replace(old, new))
    with pytest.raises(UsageError, match=f"own.toml.*{re.escape(message)}"):
        load_known_issues([path], BUILT_IN)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_sliding_rows_pass_or_are_known_in_both_half_dtypes(dtype, worker):
    """Which dtypes torch hands to oneDNN depends on the CPU."""
    result = worker.run(Check(Case.from_id(f"{dtype}-b1-h1-lq64-lk192-d64-grad:q-k:overlapping"), Target("cpu")))
    assert result.status == "pass" or known(result, SHIPPED.values()) == "cpu-sliding-rows-raise-in-backward"
