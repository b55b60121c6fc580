import pytest
import torch
from msgspec.structs import replace

from builders import CASE, accept, check_here, judge, make_result, make_run, store
from folders import ROOT, TESTS
from sample_kernels import correct
from sdpa_harness.oracle.fingerprints import reference_fingerprints
from sdpa_harness.results.baseline import find_baseline, read_run_or_baseline
from sdpa_harness.results.judge import Change, environment_changes, moved_references
from sdpa_harness.results.records import ReferenceFingerprint

pytest_plugins = ["builders"]

OTHER = "fp16-b1-h1-lq4-lk4-d8"
COMMITTED = ROOT / "baselines/cpu-x86_64-avx2.jsonl"


@pytest.fixture
def compared(tmp_path):
    return lambda old, new: judge(new, accept(old, tmp_path))


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ({"ratio": 0.3, "fingerprint": 5}, {"ratio": 0.41, "fingerprint": 5}, []),
        ({"ratio": 0.01}, {"ratio": 0.05}, []),
        ({"ratio": 0.2, "fingerprint": 5}, {"ratio": 0.6, "fingerprint": 6}, [Change.LESS_ACCURATE]),
        ({"ratio": 0.6}, {"ratio": 0.2}, [Change.MORE_ACCURATE]),
        ({"fingerprint": 0}, {"fingerprint": 6}, [Change.OUTPUT]),
        ({}, {"fingerprint": 6}, []),
        ({"kernel": "cpu", "fingerprint": 5}, {"kernel": "math", "fingerprint": 6}, [Change.KERNEL]),
        ({"status": "fail"}, {"status": "fail"}, [Change.STILL_FAILING]),
        ({"kernel": "math"}, {"status": "fail", "kernel": "cpu"}, [Change.NEW_FAILURE, Change.KERNEL]),
        ({}, {"case": OTHER}, [Change.ADDED, Change.MISSING]),
    ],
)
def test_each_kind_of_change(compared, old, new, changes):
    assert list(compared(make_run(make_result(**old)), make_run(make_result(**new))).changes) == changes


def test_a_guard_that_is_no_longer_needed(compared):
    guarded = make_result(guard="contiguous-qkv")
    ((then, now),) = compared(make_run(make_result("fail"), guarded), make_run(make_result(), guarded)).guard_changes
    assert (then.word, now.word) == ("needed", "not needed")


def test_moved_generators_are_told_from_a_moved_math(compared):
    old, new = make_run(make_result()), make_run(make_result(), torch="2.14.0", details={"cudnn": "9"})
    old.header.reference = dict.fromkeys("abc", ReferenceFingerprint(1, 0.5))
    new.header.reference = {
        "a": ReferenceFingerprint(2, 0.7),
        "b": ReferenceFingerprint(1, 0.5000001),
        "c": ReferenceFingerprint(1, 0.5 + 1e-11),
    }
    stored = compared(old, new).baseline.header
    assert moved_references(stored, new.header) == {"inputs": ["a"], "math": ["b"]}
    assert environment_changes(stored, new.header) == {"torch": ("2.13.0+cpu", "2.14.0"), "cudnn": ("-", "9")}


def test_this_machine_has_the_reference_fingerprints_of_the_committed_baseline():
    baseline = find_baseline(str(COMMITTED), "any")
    here = make_run()
    here.header.reference = reference_fingerprints()
    assert len(baseline.header.reference.keys() & here.header.reference.keys()) > 20
    assert moved_references(baseline.header, here.header) == {}
    assert COMMITTED.stat().st_size < 2_000_000


def test_the_fingerprint_follows_the_outputs_roundings_and_not_the_gradients():
    def unsteady_gradients(query, key, value):
        query = query + 0
        query.requires_grad_().register_hook(lambda gradient: gradient * (1 + 2**-9 * torch.randn_like(gradient)))
        return correct(query, key, value)

    def rounds_weights(query, key, value):
        return (query.float() @ key.float().mT / 4).softmax(-1).bfloat16() @ value

    plain, unsteady, rounded = (
        check_here(kernel, dtype="bf16", grads="qkv") for kernel in (correct, unsteady_gradients, rounds_weights)
    )
    assert {plain.status, unsteady.status, rounded.status} == {"pass"}
    assert plain.fingerprint == unsteady.fingerprint != rounded.fingerprint


def test_an_update_leaves_a_ratio_that_barely_moved_alone(tmp_path):
    texts = []
    for ratio in (0.30, 0.32, 0.5):
        run = make_run(make_result(ratio=ratio))
        accept(run, tmp_path)
        texts.append((tmp_path / "cpu-test.jsonl").read_text())
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize("folder", ["schema_1", "schema_1/fingerprinted"])
def test_released_files_compare_with_each_other(cli_here, folder):
    stored = TESTS / folder
    assert len(read_run_or_baseline(stored / "baseline.jsonl").results) == 4
    for old, new in ((stored, stored / "baseline.jsonl"), (stored / "baseline.jsonl", stored)):
        done = cli_here("compare", old, new, "--out", "out")
        assert (done.returncode, "4 checks, each as in the baseline" in done.stdout) == (0, True)


def test_exit_codes_and_warnings_of_the_command(cli_here, tmp_path):
    good = make_run(make_result(kernel="cpu"), make_result(case=OTHER))
    moved = make_run(make_result(kernel="math"), make_result(case=OTHER))
    moved.header = replace(moved.header, harness="9.0")
    runs = {
        "good": good,
        "moved": moved,
        "bad": make_run(make_result("fail"), make_result(case=OTHER)),
        "partial": make_run(make_result(kernel="cpu"), complete=False),
        "other": make_run(make_result(backend="math")),
    }
    for name, run in runs.items():
        store(run, tmp_path / name)
    for words, exit_code, text in (
        ("good bad", 1, f"rerun: sdpa-harness run --case {CASE} --backend cpu"),
        ("bad good", 0, "fixed: 1 check"),
        ("good moved", 0, "the harness's versions differ"),
        ("good moved --fail-on other-kernel", 1, "cpu became math"),
        ("good partial", 2, "did not finish"),
        ("partial good", 2, "did not finish"),
        ("good other", 2, "no check in common"),
        ("good nowhere", 2, "nowhere: No such file"),
    ):
        done = cli_here("compare", *words.split())
        assert (done.returncode, text in done.stdout + done.stderr) == (exit_code, True), words
