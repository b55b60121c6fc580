"""The CUDA path, with torch's CUDA build on the stand-in GPU. tests/stand_in_gpu/install builds that."""

import fcntl
import json
import os
import re
import shutil
import subprocess
import zipfile

import pytest

from folders import TESTS
from sdpa_cases import suite
from sdpa_cases.facts import is_misaligned
from sdpa_harness.results.known_issues import load_known_issues
from sdpa_harness.results.runs import read_run

FUSED = ["efficient", "flash", "cudnn"]
PLAIN = "fp16-b2-h4-lq64-lk128-d64"
MISALIGNED = f"{PLAIN}-q:odd_rows"
MEMORY_CHECKER = {"FAKE_MEMCHECK": "1", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
PROGRAM = """
import sys, torch, torch.nn.functional as F

class Layer(torch.nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

x = torch.randn(2, 2, 40, int(sys.argv[1]), dtype=torch.float16, device="cuda", requires_grad=True)
Layer()(x[..., :32]).float().sum().backward()
"""

needs_stand_in = pytest.mark.skipif(
    "STAND_IN_VENV" not in os.environ and not (TESTS.parent / ".venv-stand-in").exists(),
    reason="needs the stand-in GPU: tests/stand_in_gpu/install",
)
pytestmark = [needs_stand_in, pytest.mark.slow]


@pytest.fixture
def launch(tmp_path):
    for name in ("sample_kernels.py", "gpu_kernels.py"):
        shutil.copy(TESTS / name, tmp_path)
    environ = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "CUDA_"))}

    def run(*words, **variables):
        command = [TESTS / "stand_in_gpu/launch", *map(str, words)]
        done = subprocess.run(command, cwd=tmp_path, env=environ | variables, capture_output=True, text=True)
        print(done.stdout[-6000:], done.stderr[-3000:])
        return done

    return run


@pytest.fixture
def run(launch, tmp_path):
    """The exit code and the stored run. A list repeats its option, and a name in capitals is a variable."""

    def run(**options):
        variables = {name: options.pop(name) for name in list(options) if name.isupper()}
        words = [
            f"--{name}={value}"
            for name, given in {"guard": "none", **options}.items()
            for value in (given if isinstance(given, list) else [given])
        ]
        return launch("sdpa-harness", "run", *words, "--out=out", **variables).returncode, read_run(tmp_path / "out")

    return run


def statuses(found):
    return [result.status for result in found.results]


def passing(found):
    return {(result.backend, result.kernel) for result in found.results if result.status == "pass"}


def test_smoke_is_green_on_the_fused_kernels_and_becomes_no_baseline(run, launch, tmp_path):
    code, found = run(backend=FUSED, require=FUSED)
    assert (code, passing(found)) == (0, {(name, name) for name in FUSED})
    assert (found.header.environment.device, found.header.environment.platform) == ("cuda", "cuda-sm90-stand-in")
    assert "Not yet seen on hardware" in (tmp_path / "out/report.md").read_text()
    refused = launch("sdpa-harness", "baseline", "update", "out")
    assert (refused.returncode, "emulated" in refused.stderr, (tmp_path / "baselines").exists()) == (2, True, False)


def test_a_slice_of_pr_is_green_with_every_backend_and_guard(launch, tmp_path):
    assert launch("sdpa-harness", "run", "--suite=pr", "--shard=3/70", "--out=out").returncode == 0
    found = read_run(tmp_path / "out")
    assert {backend for backend, _ in passing(found)} == {*FUSED, "math", "default"}
    assert any(result.cost for result in found.results)


def test_decode_is_green_and_replays_graphs(run):
    paged = [case.id for case in suite("decode") if case.axis("block") == 256 and case.problem.dtype == "fp16"][::5]
    code, found = run(case=paged, backend="varlen")
    assert (code, set(statuses(found)), {each.replay for each in found.results}) == (0, {"pass"}, {None, "graph"})
    code, found = run(suite="decode", shard="1/29")
    graphed = {result.backend for result in found.results if result.replay == "graph"}
    assert (code, graphed >= {"gather-math", "gather-efficient", "gather-cudnn", "varlen"}) == (0, True)


def test_a_wrong_answer_planted_in_a_fused_kernel_is_red(run):
    code, found = run(case=PLAIN, backend=FUSED, FAKE_WRONG_KERNEL="flash")
    assert (code, [result.backend for result in found.results if result.status != "pass"]) == (1, ["flash"])


def test_the_report_names_the_guard_that_fixes_a_fault(launch):
    offloaded = "fp16-b2-h2-lq9-lk21-d16-mask:holes-grad:qkv-autograd:save_on_cpu"
    words = [f"--case={case}" for case in (f"{PLAIN}-k:misaligned", f"{PLAIN}-v:odd_rows", offloaded)]
    words += [f"--guard={guard}" for guard in ("contiguous-qkv", "align-qkv", "keep-saved-strides")]
    done = launch("sdpa-harness", "run", *words, "--backend=flash", "--backend=efficient", "--jobs=1", "--details")
    assert done.returncode == 0
    assert "flash-misaligned-input-faults: 2 checks on flash; align-qkv fixes 2 of the 2" in done.stdout
    assert re.search("efficient-saved-.*: 1 check on efficient; keep-saved-strides fixes 1 of the 1", done.stdout)


def test_a_known_fault_does_not_cover_a_wrong_answer_beside_it(run):
    """Each case meets a known issue of its kernel, which is about another tensor or another kind of finding."""
    cases = {
        "efficient": "fp16-b2-h2-lq9-lk24-d16-grad:qkv-autograd:save_on_cpu",
        "flash": f"{PLAIN}-scale:0",
        "cudnn": "bf16-b1-h2-lq64-lk64-d64-values:negative-mask:all-mshape:b1qk-grad:qkv",
    }
    code, found = run(case=[PLAIN, *cases.values()], backend=FUSED, jobs=1, FAKE_WRONG_KERNEL=",".join(FUSED))
    covered = {(each.backend, each.case) for each in found.results if each.known or each.status == "pass"}
    assert (code, covered) == (1, set())


def test_a_row_of_the_lowest_number_gives_zeros_on_efficient_but_for_fp16(run):
    cases = [f"{dtype}-b1-h2-lq9-lk24-d16-mask:dead_rows-mtype:additive-fill:min" for dtype in ("fp32", "bf16", "fp16")]
    _, found = run(case=cases, backend="efficient", jobs=1)
    rows = {each.case[:4]: each.padding_rows for each in found.results if each.status == "pass"}
    assert rows == {"fp32": "zeros", "bf16": "zeros", "fp16": "softmax"}


def test_a_gpu_that_takes_one_process_runs_every_check(run, tmp_path):
    cases = [*(f"fp16-b1-h2-lq{rows}-lk16-d16" for rows in range(2, 8)), MISALIGNED]
    code, found = run(case=cases, backend="flash", jobs=2, FAKE_EXCLUSIVE=str(tmp_path / "lock"))
    assert (code, sorted(each.case for each in found.results)) == (0, sorted(cases))


def test_a_gpu_that_another_program_holds_is_named_as_the_cause(launch, tmp_path):
    with (tmp_path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        done = launch("sdpa-harness", "run", "--case", PLAIN, FAKE_EXCLUSIVE=lock.name)
    assert (done.returncode, "another process holds the device 'cuda'" in done.stderr) == (2, True)


def test_fa3_is_switched_on_in_every_worker_and_recorded(run, launch, tmp_path):
    shutil.copy(TESTS / "stand_in_gpu/flash_attn_interface.py", tmp_path)
    cases, variables = [f"{PLAIN}-v:odd_rows", PLAIN, f"{PLAIN}-dropout:0.25"], {"SDPA_HARNESS_FLASH": "FA3"}
    code, found = run(case=cases, backend=["efficient", "flash"], jobs=1, **variables)
    of_flash = {each.case: each.known or each.status for each in found.results if each.backend == "flash"}
    assert (code, [of_flash[case] for case in cases]) == (0, ["pass", "pass", "flash-3-and-4-dropout-raises"])
    assert found.header.environment.platform == "cuda-sm90-fa3-stand-in"
    assert "with `SDPA_HARNESS_FLASH=FA3`" in (tmp_path / "out/report.md").read_text()
    assert len(list(tmp_path.glob("fa3-ran-in-*"))) == 2  # The fault of efficient has cost one process.

    refused = launch("sdpa-harness", "run", "--case", PLAIN, FAKE_OLD_GPU="1", **variables)
    assert (refused.returncode, "SDPA_HARNESS_FLASH=FA3 cannot be used here" in refused.stderr) == (2, True)


def test_cudnns_switch_moves_the_default_and_is_recorded(run):
    _, found = run(case=PLAIN, backend="default", jobs=1, TORCH_CUDNN_SDPA_DEPRIORITIZED="1")
    assert passing(found) == {("default", "flash")}
    assert "TORCH_CUDNN_SDPA_DEPRIORITIZED=1" in found.header.environment.variables


def test_a_fault_in_measuring_a_guards_cost_takes_no_result(run):
    cases = ["fp16-b1-h2-lq4-lk8-d8-v:bshd", "fp16-b1-h2-lq5-lk8-d8-v:bshd"]
    code, found = run(case=cases, backend="gpu_kernels:faults_when_timed", guard="contiguous-qkv", jobs=1)
    assert (code, statuses(found)) == (0, ["pass"] * 4)
    assert [bool(result.cost) for result in found.results if result.guard] == [False, True]


def test_a_device_fault_costs_one_result_wherever_it_happens(run):
    small, later = "fp16-b1-h2-lq4-lk8-d8", "fp16-b1-h2-lq5-lk8-d8"
    cases = [f"{small}-grad:qkv-v:bshd", f"{small}-replays2-v:bshd", f"{later}-after-{small}-v:bshd", later]
    expected = {
        "faults_and_declines": ["crash", "unsupported", "crash", "crash"],
        "faults_in_a_replay": ["crash", "crash", "crash", "pass"],
        "faults_in_the_backward": ["crash", "unsupported", "pass", "pass"],
        "faults_on_nan": ["crash", "unsupported", "crash", "crash"],
        "fails_to_launch": ["error", "unsupported", "error", "error"],
        "fails_to_launch_and_raises": ["error", "unsupported", "pass", "pass"],
    }
    code, found = run(case=cases, backend=[f"gpu_kernels:{name}" for name in expected], jobs=1)
    results = {(result.backend.partition(":")[2], result.case): result for result in found.results}
    assert (code, {name: [results[name, case].status for case in cases] for name in expected}) == (1, expected)
    assert results["faults_on_nan", later].findings[0].message.endswith("an illegal memory access was encountered")


def test_the_regressions_run_to_their_end_through_device_faults(run):
    cases = [case.id for case in suite("regressions") if is_misaligned(case)]
    # cuDNN declines a mask's gradient, and then faults in inference.
    in_inference = f"{PLAIN}-mask:holes-mtype:additive-grad:m-q:odd_rows"
    code, found = run(case=[*cases, in_inference, f"{PLAIN}-after-{MISALIGNED}", PLAIN], backend=["flash", "cudnn"])
    assert (code, found.header.complete, {"crash", "pass"} <= set(statuses(found))) == (0, True, True)


def test_workers_take_two_devices_in_turn(run):
    _, found = run(case=[PLAIN, f"{PLAIN}-causal"], backend="gpu_kernels:tells_its_device", FAKE_GPUS="2")
    assert {result.reason for result in found.results} == {"cuda:0", "cuda:1"}
    code, found = run(case=f"{PLAIN}-causal-grad:qkv", backend=["efficient", "math"], device="cuda:1", FAKE_GPUS="2")
    assert (code, statuses(found)) == (0, ["pass", "pass"])


def test_the_reference_is_computed_on_the_host_where_the_device_has_no_float64(run):
    cases = [f"{PLAIN}-mask:dead_rows-mtype:additive-grad:qkvm", "bf16-b2-h2-lq20-lk24-d8-dropout:0.25-grad:qkv"]
    cases += ["fp32-b1-h2-lq8-lk8-d16-replays2", "fp16-b1-h2-lq300-lk300-d16-huge-grad:qkv", "fp64-b1-h1-lq4-lk4-d8"]
    code, found = run(case=cases, backend="default", FAKE_NO_FP64="1")
    assert (code, sorted(statuses(found))) == (0, [*["pass"] * 4, "unsupported"])


@pytest.mark.parametrize(
    ("case", "variables", "ending"),
    [
        (MISALIGNED, {}, "CUDA error: misaligned address"),
        ("fp16-b1-h2-lq9-lk9-d16", {"FAKE_WRONG_KERNEL": "flash", "FAKE_NO_FP64": "1"}, "AssertionError: out is"),
    ],
)
def test_a_failure_shrinks_to_a_script_that_shows_it(launch, case, variables, ending):
    assert launch("sdpa-harness", "shrink", case, "--backend=flash", "--minutes=0.1", **variables).returncode == 0
    assert ending in launch("python", "shrunk/repro.py", **variables).stderr
    assert not variables or launch("python", "shrunk/repro.py").returncode == 0


@pytest.mark.parametrize(
    ("width", "variables", "code", "told"),
    [
        (32, {}, 0, "judged: 1, and none is wrong"),
        (32, {"FAKE_WRONG_KERNEL": "cudnn"}, 1, "kernel: cudnn, on cuda-sm90-stand-in"),
        (33, {}, 1, "left cuda:0 unusable"),
    ],
)
def test_a_live_capture(launch, tmp_path, width, variables, code, told):
    (tmp_path / "program.py").write_text(PROGRAM)
    done = launch("sdpa-harness", "capture", "--check", "--values", "--", "python", "program.py", width, **variables)
    assert (done.returncode, told in done.stdout) == (code, True)


def test_compiled_training_with_dropout_on_two_ranks(launch):
    job = ["python", "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", TESTS / "training_job.py"]
    job += ["--device=cuda", "--compiler=aot_eager", "--dtype=float16"]
    plain, checked = launch(*job), launch("sdpa-harness", "capture", "--check", "--", *job)
    losses, checked_losses = (sorted(re.findall("losses of rank.*", each.stdout)) for each in (plain, checked))
    assert (len(losses), checked_losses) == (2, losses)
    last_line = "OK: calls seen: 12; judged: 12, and none is wrong; backwards judged: 12; not judged: 0"
    assert checked.stdout.splitlines()[-1] == last_line

    faulty = launch(
        "sdpa-harness", "capture", "--check", "--backend=efficient", "--", *job, FAKE_WRONG_KERNEL="efficient"
    )
    assert (faulty.returncode, "in BertForMaskedLM.bert.encoder.layer.0.attention.self:" in faulty.stdout) == (1, True)


def test_a_program_that_ends_with_a_backward_exits_cleanly(launch):
    """On one core, with the GIL held, autograd's thread is sure to be at work still."""
    start = "import os, sys, torch; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); sys.setswitchinterval(5)"
    backward = "torch.ones(3, device='cuda', requires_grad=True).sum().backward()"
    assert launch("python", "-c", f"{start}; {backward}").returncode == 0


def test_the_tests_that_need_a_gpu_pass(launch, tmp_path):
    """Among them is the reproduction of each known issue of a GPU kernel."""
    done = launch(TESTS.parent / ".ci/gpu", "back", "--stage=tests", "--jobs=1", FAKE_GPUS="2")
    with zipfile.ZipFile(tmp_path / "back/runs.zip") as archive:
        log = archive.read("tests/log.txt").decode()
    assert (done.returncode, "test_known_issues.py::test_on_a_gpu" in log) == (0, True), log


def test_the_stages_for_a_borrowed_gpu_stop_in_time_and_continue(launch, tmp_path):
    def slot(folder, *words, **variables):
        done = launch(
            TESTS.parent / ".ci/gpu", folder, "--stage=smoke", "--stage=pr-flash", "--jobs=1", *words, **variables
        )
        return done.returncode, (tmp_path / folder / "summary.txt").read_text()

    # A shard keeps the suites small. The first slot has time for nothing, and the last needs none.
    small = ("--shard=1/40", "--guard=none")
    code, summary = slot("first", "--minutes=0.45", *small)
    assert (code, summary.count("UNFINISHED")) == (2, 2)
    code, summary = slot("second", "--from=first/runs.zip", *small)
    assert (code, summary.count("OK: nothing new is wrong")) == (0, 2)
    assert slot("third", "--from=second/runs.zip", "--minutes=0.42", *small) == (0, summary)
    assert slot("fourth", "--from=second/runs.zip", "--minutes=0.42", *small, FAKE_WRONG_KERNEL="flash")[0] == 2
    assert sorted(path.name for path in (tmp_path / "second").rglob("*")) == ["runs.zip", "summary.txt"]


def test_under_a_memory_checker_a_fenced_case_shows_a_read_past_the_end(run):
    split = "fp16-b1-h1-lq1-lk257-d8"
    options = {"backend": ["gpu_kernels:reads_past_the_keys", "flash"], "case": [PLAIN, f"{PLAIN}-fenced", split]}
    code, stored = run(**options, jobs=1, **MEMORY_CHECKER)
    wrong = {(each.backend, each.case, each.known) for each in stored.results if each.status != "pass"}
    assert (code, wrong) == (
        1,
        {
            ("gpu_kernels:reads_past_the_keys", f"{PLAIN}-fenced", None),
            ("flash", split, "flash-writes-past-log-sum-exp"),
        },
    )


def test_the_reproductions_that_need_a_switch_or_a_memory_checker(launch, tmp_path):
    shutil.copy(TESTS / "stand_in_gpu/flash_attn_interface.py", tmp_path)
    scripts = {issue.id: issue.reproduction for issue in load_known_issues()}
    for name in ("flash-writes-past-log-sum-exp", "flash-3-and-4-dropout-raises"):
        assert "AssertionError" in launch("python", "-c", scripts[name], **MEMORY_CHECKER).stderr


def test_outputs_are_compared_on_the_device(launch):
    """These are counts and not timings, so they are the same on every machine."""
    done = launch("python", TESTS.parent / "benchmarks/device_traffic.py", "smoke", "--shard", "1/12")
    traffic = json.loads(done.stdout)
    assert traffic["executed checks"] > 100
    assert 1 <= traffic["synchronizations"] <= 14
    assert 0 < traffic["bytes to the host"] <= 30_000
    assert traffic["cuDNN calls"] >= 4 * traffic["cuDNN plans"] > 0


def test_a_teams_model_trains_on_each_kernel_and_the_first_screen_says_why_it_does_not_get_flash(launch, tmp_path):
    shutil.copy(TESTS / "team_models.py", tmp_path / "team.py")
    done = launch("sdpa-harness", "run", "--model=team:training", "--patch=team:fold_scale", "--out=out")
    statuses = {(each.backend, each.status) for each in read_run(tmp_path / "out").results}
    assert statuses == {
        ("flash", "unsupported"),
        *((name, "pass") for name in ("cudnn", "default", "efficient", "math")),
    }
    assert "not flash: Flash Attention does not support non-null attn_mask" in done.stdout
    assert "changes the model's results within rounding" in done.stdout


def test_a_model_that_stays_on_the_cpu_is_no_result_of_the_gpu(launch, tmp_path):
    shutil.copy(TESTS / "team_models.py", tmp_path / "team.py")
    done = launch("sdpa-harness", "run", "--model=team:left_on_the_cpu")
    assert (done.returncode, "makes a call on cpu; move the model" in done.stderr) == (2, True)
