"""Runs as users make them, which once ended with the wrong verdict."""

import json
import shlex
import shutil

import pytest
import torch
from msgspec.structs import replace

import sdpa_harness
from builders import CASE, accept, check_here, judge, make_result, make_run, review, store
from sample_kernels import correct
from sdpa_cases import Case, grid
from sdpa_harness.errors import UsageError
from sdpa_harness.results.baseline import find_baseline, read_run_or_baseline
from sdpa_harness.results.judge import Change
from sdpa_harness.results.records import IssueNote
from sdpa_harness.results.runs import read_run

pytest_plugins = ["builders"]

OTHER = Case.of(q_len=5).id
OWN = ("--backend", "own:kernel", "--guard", "none")
KNOWN = """schema = 1
[[issue]]
id = "rounds-badly"
explanation = "It has a fault of its own."
backends = ["own:kernel"]
findings = ["mismatch", "nonfinite", "weights_sum"]
"""
# torch's CPU kernel gives NaN here.
WRONG_IN_TORCH = "fp32-b1-h1-lq4-lk4-d8-causal-scale:0"


@pytest.fixture
def kernel(tmp_path):
    """Writes own:kernel, whose lines may change the right answer `out`."""

    def write(*lines, head=""):
        body = "".join(f"    {line}\n" for line in ("out = mine.correct(q, k, v, **options)", *lines, "return out"))
        (tmp_path / "own.py").write_text(
            f"import mine, sdpa_harness, torch\n{head}\ndef kernel(q, k, v, **options):\n{body}"
        )
        shutil.rmtree(tmp_path / "__pycache__", ignore_errors=True)
        (tmp_path / "known.toml").write_text(KNOWN)

    return write


def rerun_of(done):
    return shlex.split(next(line for line in done.stdout.splitlines() if "rerun: " in line).partition("rerun: ")[2])[1:]


@pytest.mark.parametrize(
    ("accepted", "grown"),
    [
        (lambda out, v: out.index_fill(2, torch.tensor(0), torch.nan), lambda out, v: out * torch.nan),
        (lambda out, v: out.double(), lambda out, v: out.double() + 1),
        (lambda out, v: (v.data[0, 0, 0, :1].fill_(7), out)[1], lambda out, v: (v.data.fill_(7), out)[1]),
    ],
    ids=["more NaN", "a wrong dtype, then wrong numbers too", "more of an input is overwritten"],
)
def test_a_baseline_covers_each_kind_of_finding_only_at_its_size(tmp_path, accepted, grown):
    def run(corrupt):
        result = check_here(lambda q, k, v: corrupt(correct(q, k, v), v))
        return make_run(replace(result, backend="mine"))

    baseline = accept(run(accepted), tmp_path)
    assert [judge(run(corrupt), baseline).outcome.exit_code for corrupt in (accepted, grown)] == [0, 1]


def test_neither_a_known_issue_nor_the_baseline_covers_a_fault_that_has_grown(cli_here, kernel):
    words = ("run", "--case", OTHER, *OWN, "--known-issues", "known.toml")
    kernel("out[0, 0, 0] += 1e-3")
    assert cli_here(*words, "--out", "before").returncode == 0
    assert "Newly accepted" in cli_here("baseline", "update", "before").stdout
    assert "Newly accepted" not in cli_here("baseline", "update", "before").stdout
    kernel("out[0, 0, 0] += 1")
    done = cli_here(*words)
    assert (done.returncode, "worse failure" in done.stdout) == (1, True)


def test_a_known_fault_in_inference_on_another_kernel_is_a_regression_of_a_pass():
    result = make_result("fail", kernel="math", known="theirs")
    result.findings[0].in_inference, result.findings[0].kernel = True, "cpu"
    judgement = judge(make_run(result), [make_result(kernel="math")])
    assert (judgement.changes, judgement.outcome.exit_code) == ({Change.NEW_FAILURE: 1}, 1)


def capture(**options):
    query = torch.randn(1, 1, 4, 8, generator=torch.Generator().manual_seed(0))
    with sdpa_harness.capture("model.jsonl"):
        torch.nn.functional.scaled_dot_product_attention(query, query, query, **options)
    return "run", "--suite", "model.jsonl"


def test_nothing_covers_the_wrong_numbers_of_a_captured_program(cli_here):
    words = (*capture(is_causal=True, scale=0.0), "--backend", "default")
    done = cli_here(*words, "--guard", "none", "--out", "out")
    assert (done.returncode, "known issue cpu-causal-nonpositive-scale" in done.stdout) == (1, True)
    assert cli_here("baseline", "update", "out").returncode == 0
    assert cli_here(*rerun_of(done)).returncode == 1
    assert [
        cli_here(*words, "--gate", guard, "--jobs", 1).returncode for guard in ("fold-scale", "mine:passes_on")
    ] == [0, 1]


def test_nan_that_was_injected_and_lost_is_only_mentioned_on_a_capture(cli_here, kernel):
    kernel("out = out.nan_to_num()")
    done = cli_here(*capture(), *OWN)
    assert (done.returncode, "NaN in an input is lost" in done.stdout) == (0, True)
    assert cli_here("run", "--case", CASE, *OWN).returncode == 1


NARROW = "@sdpa_harness.supports(dtypes=['fp16'], head_dims=[24], gradients=False, masks={})"


def test_fitted_checks_that_a_kernel_stops_supporting_are_lost_support(cli_here, kernel):
    words = ("run", *OWN, "--where", "mask=holes", "--where", "q_len=17", "--jobs", 1)
    kernel(head=NARROW.format(["bool", "additive"]))
    assert cli_here(*words, "--out", "before").returncode == 0
    cli_here("baseline", "update", "before")
    kernel(head=NARROW.format(["bool"]))
    done = cli_here(*words)
    assert (done.returncode, "lost support" in done.stdout) == (1, True)


def test_a_backend_that_was_named_must_execute_something(cli_here):
    done = cli_here("run", "--case", CASE, "--backend", "flash", "--backend", "math")
    assert (done.returncode, "flash executed nothing: needs a CUDA" in done.stdout) == (2, True)


@pytest.mark.parametrize(("shard", "exit_code"), [("1/2", 0), (None, 2)])
def test_a_named_backend_may_execute_nothing_in_one_shard(shard, exit_code):
    results = make_result(backend="math"), make_result("unsupported")
    assert judge(make_run(*results, rules={"backends": ["cpu"], "shard": shard})).outcome.exit_code == exit_code


def test_a_baseline_remembers_which_issues_vary(tmp_path):
    rules = {"issues": {"theirs": IssueNote(["It depends on the vector width."], "platform")}}
    stored = accept(make_run(make_result("fail", known="theirs"), platform="cpu-other", rules=rules), tmp_path)
    assert judge(read_run_or_baseline(stored.path), [make_result()]).outcome.exit_code == 0


@pytest.mark.parametrize(
    ("stored", "platform", "used"),
    [
        (["cpu-x86_64-avx2"], "cpu-x86_64-avx512", "cpu-x86_64-avx2"),
        (["cpu-aarch64-default", "cpu-x86_64-avx2"], "cpu-x86_64-avx512", "cpu-x86_64-avx2"),
        (["cpu-x86_64-avx2"], "cuda-sm90", None),
        (["cuda-sm90"], "cuda-sm90-stand-in", None),
    ],
)
def test_another_cpu_gets_the_nearest_baseline(tmp_path, monkeypatch, stored, platform, used):
    monkeypatch.chdir(tmp_path)
    for name in stored:
        accept(make_run(make_result(), platform=name), tmp_path / "baselines")
    found = find_baseline(None, platform)
    assert (found and found.path.stem) == used


def test_another_gpu_is_told_to_record_its_own_baseline(tmp_path):
    accept(make_run(make_result(), platform="cuda-sm90"), tmp_path)
    with pytest.raises(UsageError, match=r"none for cuda-sm80.*baseline update"):
        find_baseline(str(tmp_path), "cuda-sm80")


@pytest.mark.parametrize(
    ("varies_with", "platform", "exit_code"),
    [(None, "cpu-other", 1), ("platform", "cpu-other", 0), ("platform", "cpu-test", 1), ("run", "cpu-test", 0)],
)
def test_a_baseline_yields_only_to_a_known_issue_that_varies(varies_with, platform, exit_code):
    rules = {"issues": {"theirs": IssueNote([], varies_with)}}
    run = make_run(make_result("fail", known="theirs"), platform=platform, rules=rules)
    assert judge(run, [make_result()]).outcome.exit_code == exit_code


@pytest.mark.parametrize(
    ("off", "on", "word", "exit_code"),
    [
        ({"status": "unsupported"}, {}, "needed", 0),
        ({}, {"status": "out_of_memory"}, "harmful", 1),
        ({}, {"status": "unsupported"}, "harmful", 1),
        ({}, {"status": "fail", "known": "theirs"}, "harmful", 1),
        ({"status": "fail"}, {"status": "out_of_memory"}, "ineffective", 1),
        ({"status": "fail", "ratio": 2}, {"status": "fail", "ratio": 900}, "harmful", 1),
        ({"status": "out_of_memory"}, {"status": "out_of_memory"}, "inconclusive", 0),
    ],
)
def test_a_guard_and_its_gate(off, on, word, exit_code):
    passing = [make_result(case=OTHER, guard=guard) for guard in (None, "mine:guard")]
    judgement = judge(
        make_run(make_result(**off), make_result(guard="mine:guard", **on), *passing, rules={"gate": "mine:guard"})
    )
    assert (judgement.guards[0].word, judgement.outcome.exit_code) == (word, exit_code)


KNOWN_FAILURE = {"status": "fail", "known": "theirs", "ratio": 8}


@pytest.mark.parametrize(
    ("before", "now", "exit_code"),
    [
        ([KNOWN_FAILURE], [KNOWN_FAILURE, KNOWN_FAILURE], 0),
        ([KNOWN_FAILURE], [KNOWN_FAILURE, KNOWN_FAILURE | {"ratio": 9000}], 1),
        ([KNOWN_FAILURE, KNOWN_FAILURE], [{}, KNOWN_FAILURE], 1),
        ([{}, KNOWN_FAILURE], [{}, KNOWN_FAILURE], 0),
        ([{}, {"status": "out_of_memory"}], [{}, {"status": "out_of_memory"}], 1),
        ([], [{"captured": "asked", **KNOWN_FAILURE}, {"captured": "extra", **KNOWN_FAILURE}], 1),
        ([], [{"captured": "asked", "status": "unsupported"}] * 2, 2),
    ],
)
def test_a_gate_holds_its_guard_against_the_same_check_without_it(before, now, exit_code):
    def pair(fields):
        return [make_result(guard=guard, **each) for guard, each in zip((None, "g"), fields, strict=False)]

    run = make_run(*pair(now), make_result(case=OTHER), rules={"gate": "g"})
    assert judge(run, pair(before)).outcome.exit_code == exit_code


def test_advice_to_drop_a_guard_names_its_platform():
    summary = str(review(make_run(make_result(), make_result(guard="mine:guard"))).sections)
    assert "not needed on cpu-test" in summary
    assert "holds for cpu-test alone" in summary


def remove_all_but_the_run(tmp_path):
    """This is what another machine has."""
    for name in ("known.toml", "own.py"):
        (tmp_path / name).unlink(missing_ok=True)
    shutil.rmtree(tmp_path / "baselines", ignore_errors=True)


@pytest.mark.parametrize(
    ("options", "exit_code"),
    [
        (["--case", WRONG_IN_TORCH, "--known-issues", "none", "--gate", "fold-scale"], 0),
        (["--case", CASE, *OWN, "--known-issues", "known.toml"], 0),
        (["--case", OTHER, *OWN], 0),
        (["--case", OTHER, *OWN, "--baseline", "none"], 1),
        (["--case", OTHER, *OWN, "--fail-on", "still-failing"], 1),
        (["--case", CASE, "--case", WRONG_IN_TORCH, *OWN, "--max-failures", 1, "--jobs", 1], 1),
    ],
)
def test_a_report_elsewhere_says_what_the_job_said(cli_here, kernel, tmp_path, options, exit_code):
    kernel("out += 1")
    accepted = make_result("fail", OTHER, "own:kernel")
    accepted.findings.append(replace(accepted.findings[0], kind="weights_sum"))
    accept(make_run(accepted, platform="cpu"), tmp_path / "baselines")
    assert cli_here("run", *options, "--out", "out").returncode == exit_code
    remove_all_but_the_run(tmp_path)
    assert cli_here("report", "out", "--out", "again", "--format", "markdown").returncode == exit_code
    assert (tmp_path / "again/report.md").read_text() == (tmp_path / "out/report.md").read_text()
    assert ("a fault of its own" in (tmp_path / "again/report.md").read_text()) == ("known.toml" in options)


def test_a_rerun_keeps_the_rules_that_made_it_a_failure(cli_here):
    words = ("run", "--case", WRONG_IN_TORCH, "--backend", "cpu", "--guard", "none")
    cli_here(*words, "--out", "before")
    cli_here("baseline", "update", "before")
    assert cli_here(*rerun_of(cli_here(*words, "--known-issues", "none", "--baseline", "none"))).returncode == 1


def test_a_rerun_on_a_gpu_sets_the_switches_again():
    header = make_run(device="cuda:0", details={"SDPA_HARNESS_FLASH": "FA3", "gpu": "H100"}).header
    assert header.command(make_result()).startswith("SDPA_HARNESS_FLASH=FA3 sdpa-harness run ")


def test_the_suggested_shrink_does_not_call_right_numbers_wrong_and_quotes_its_script(cli_here, kernel):
    kernel("out += 1")
    failed = cli_here("run", "--case", Case.of(dtype="bf16", kv_len=3).id, *OWN)
    (command,) = (line.partition("trigger: ")[2] for line in failed.stdout.splitlines() if "trigger: " in line)
    done = cli_here(*shlex.split(command)[1:], "--minutes=0", "--out", "my bug")
    assert "1 of 1 failures have a verified reproduction" in done.stdout
    assert "cpu: right" in done.stdout
    assert "python 'my bug/repro.py'" in done.stdout


def test_one_fault_is_one_group_whatever_it_does_to_the_numbers():
    cases = grid(dtype=["fp16", "bf16", "fp32"], causal=[False, True], v_layout=["padded", "contiguous"])
    kinds = iter(["mismatch", "nonfinite", "weights_sum"] * 2)
    results = [
        make_result("fail", case.id, kind=next(kinds)) if "padded" in case.id else make_result(case=case.id)
        for case in cases
    ]
    results[0].findings.append(replace(results[0].findings[0], tensor="dv"))
    (cause,) = review(make_run(*results)).causes
    assert cause.title == "cpu: wrong output when K and V strides differ"


def test_one_failing_case_names_no_axis():
    passing = [make_result(case=case.id) for case in grid(q_len=range(1, 30))]
    (cause,) = review(make_run(make_result("fail", Case.of(dtype="bf16", causal=True).id), *passing)).causes
    assert cause.title == "cpu: wrong output"


@pytest.mark.parametrize(
    ("words", "name"),
    [
        *((["run", "--case", CASE], name) for name in ("results.jsonl", "results.csv", "junit.xml", "report.md")),
        (["report", "stored"], "report.html"),
        (["compare", "stored", "stored"], "results.csv"),
        (["merge", "stored"], "results.jsonl"),
        (["history", "stored"], "history.md"),
        (["fuzz", "--cases", 1, "--backend", "math"], "findings.toml"),
        (["shrink", CASE, "--backend", "math"], "repro.py"),
    ],
)
def test_no_command_deletes_a_file_that_is_not_ours(cli_here, tmp_path, words, name):
    store(make_run(make_result()), tmp_path / "stored")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("a week of work\n")
    done = cli_here(*words, "--out", "out")
    assert (done.returncode, f"{name} was not written by sdpa-harness" in done.stderr) == (2, True)
    assert (tmp_path / "out" / name).read_text() == "a week of work\n"


def test_a_baseline_or_a_note_in_the_output_folder_is_not_lost(cli_here, tmp_path):
    accept(make_run(make_result()), tmp_path / "first/results.jsonl")
    assert cli_here("run", "--case", CASE, "--out", "first").returncode == 2
    (tmp_path / "second/.replaced").mkdir(parents=True)
    (tmp_path / "second/.replaced/notes.txt").touch()
    assert cli_here("run", "--case", CASE, "--out", "second").returncode == 0
    assert (tmp_path / "second/.replaced/notes.txt").exists()


def test_every_file_of_ours_is_replaced(cli_here, tmp_path):
    store(make_run(make_result()), tmp_path / "stored")
    for words in (["report", "stored"], ["history", "stored"], ["merge", "stored"]) * 2:
        assert cli_here(*words, "--out", "out").returncode == 0


def test_updates_at_the_same_time_lose_no_entry(cli, tmp_path):
    many = [make_result(case=case.id) for case in grid(q_len=range(1, 500))]
    accept(make_run(*many), tmp_path / "baselines")
    for number in range(3):
        store(make_run(make_result(backend=f"kernel{number}")), tmp_path / str(number))
    for process in [cli("baseline", "update", number, wait=False) for number in range(3)]:
        process.communicate()
    assert len(find_baseline(str(tmp_path / "baselines"), "cpu-test").results) == len(many) + 3


def test_a_switch_that_a_kernel_sets_on_import_does_not_reach_math(cli_here, kernel):
    kernel(head="torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)")
    assert (
        cli_here("run", "--case", Case.of(dtype="bf16", values="large").id, *OWN, "--backend", "math").returncode == 0
    )


def test_a_run_of_the_last_release_gets_its_sizes_and_known_issues_on_reading(tmp_path):
    result = make_result("fail", known="cpu-causal-nonpositive-scale")
    result.findings[0].message = "out[0] is nan, expected 1: inf times its budget (1,200 of 1,632 elements are over)"
    file = store(make_run(result, rules={"schema": 1}), tmp_path) / "results.jsonl"
    assert "count" not in json.loads(file.read_text().splitlines()[1])["findings"][0]
    run = read_run(file)
    assert (run.results[0].findings[0].count, list(run.header.issues)) == (1200, [result.known])
