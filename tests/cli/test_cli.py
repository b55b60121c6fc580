import shlex
from collections import Counter
from contextlib import closing
from dataclasses import fields

import pytest

from rendered import outside_code
from sdpa_cases import Case
from sdpa_cases.suites.families import MODERNBERT
from sdpa_harness.guards import BUILT_IN
from sdpa_harness.results.runs import read_run
from sdpa_harness.runner.request import Request
from sdpa_harness.runner.session import Session

pytest_plugins = ["builders"]

STRIDED = Case.of(**MODERNBERT).id
BROADCAST = Case.of(mask="padding", mask_shape="b11k").id
TWO_CASES = ("--case", STRIDED, "--case", BROADCAST, "--jobs", 1)
FIVE_ROWS = Case.of(q_len=5).id


def test_a_part_of_smoke_is_clean_but_for_known_issues(cli_here, tmp_path):
    done = cli_here("run", "--where", "scale=0", "--out", "out", "--jobs", 1)
    results = read_run(tmp_path / "out").results
    assert done.returncode == 0, done.stdout
    assert {result.backend for result in results} == {"math", "cpu", "default"}
    assert any(result.known for result in results)
    for text in (done.stdout, (tmp_path / "out/report.md").read_text()):
        assert "no baseline for cpu-" in text.replace("`", "").lower()
        assert all(result.known in text for result in results if result.known)


def test_smoke_has_checks_for_each_guard_that_can_act_on_a_cpu():
    with closing(Session(Request(device="cpu", baseline="none"))) as session:
        planned = {check.key.guard for check in session.plan.checks}
    unused = {"avoid-efficient", "avoid-flash", "avoid-cudnn", "reject-invalid", "keep-saved-strides"}
    assert planned == {None, *BUILT_IN} - unused


def test_a_failure_comes_with_a_command_that_reruns_it(cli_here, tmp_path):
    done = cli_here("run", "--backend", "mine:v_with_k_row_stride", *TWO_CASES)
    assert done.returncode == 1
    assert "the workaround contiguous-qkv fixes this" in done.stdout
    (command,) = (line.partition("rerun: ")[2] for line in done.stdout.splitlines() if "rerun: " in line)
    assert cli_here(*shlex.split(command)[1:], "--out", "again").returncode == 1
    assert [(result.case, result.status) for result in read_run(tmp_path / "again").results] == [(STRIDED, "fail")]


def test_a_failure_that_needs_an_earlier_call_is_rerun_with_it(cli_here, tmp_path):
    first, second = (Case.of(scale=scale).id for scale in (1, 0.1))
    cli_here(
        "run", "--backend", "mine:caches_scale_by_shape", "--case", first, "--case", second, "--jobs", 1, "--out", "out"
    )
    (failure,) = (result for result in read_run(tmp_path / "out").results if result.status == "fail")
    assert (failure.case, failure.findings[-1].kind) == (second, "earlier_call")
    again = cli_here(*shlex.split(failure.rerun)[1:])
    assert again.returncode == 1
    assert f"passes alone, and fails after {first}" in again.stdout


def test_a_closed_pipe_is_no_failure(cli):
    process = cli("run", "--case", FIVE_ROWS, wait=False)
    process.stdout.close()
    assert process.wait(timeout=120) == 0
    process.stderr.close()


def test_a_gate_judges_what_would_ship(cli_here):
    words = ["run", "--backend", "mine:masks_only_the_first_row", *TWO_CASES, "--gate"]
    assert cli_here(*words, "expand-mask").returncode == 0
    assert cli_here(*words, "contiguous-qkv").returncode == 1


def test_a_users_guard_gets_a_verdict(cli_here):
    done = cli_here("run", "--backend", "math", "--guard", "mine:doubles_output", "--case", FIVE_ROWS)
    assert done.returncode == 1
    assert "harmful" in done.stdout


def test_a_baseline_accepts_failures_and_shows_what_changed(cli_here, tmp_path):
    def run_with(kernel, *words):
        (tmp_path / "current.py").write_text(f"from mine import {kernel} as kernel")
        return cli_here("run", "--backend", "current:kernel", "--guard", "none", *TWO_CASES, *words)

    assert run_with("v_with_k_row_stride", "--out", "out").returncode == 1
    assert "1 of them failing" in cli_here("baseline", "update", "out").stdout
    (baseline,) = (tmp_path / "baselines").iterdir()
    assert run_with("v_with_k_row_stride").returncode == 0
    changed = run_with("masks_only_the_first_row", "--baseline", baseline)
    assert changed.returncode == 1
    assert "which passed in the baseline" in changed.stdout
    assert "fixed: 1 check" in changed.stdout


def test_a_run_that_stopped_early_exits_1_and_is_no_baseline(cli_here, tmp_path):
    assert (
        cli_here(
            "run", "--backend", "mine:unscaled", "--max-failures", 3, "--guard", "none", "--jobs", 1, "--out", "out"
        ).returncode
        == 1
    )
    assert Counter(result.status for result in read_run(tmp_path / "out").results)["fail"] == 3
    refused = cli_here("baseline", "update", "out")
    assert (refused.returncode, "did not finish" in refused.stderr) == (2, True)


def test_a_kernels_words_stay_text(cli_here, tmp_path):
    done = cli_here("run", "--backend", "mine:raises", "--case", FIVE_ROWS, "--out", "out")
    assert "[bold]size[/bold]" in done.stdout
    assert "\x1b" not in done.stdout
    comment = (tmp_path / "out/report.md").read_text()
    assert ("@someone" in comment, "@someone" in outside_code(comment)) == (True, False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--suite", "smok"], "choose from smoke, pr"),
        (["--backend", "flsh"], "choose from math, cpu, efficient, flash, cudnn, overrideable, default"),
        (["--case", "fp16-b1-h1-lq4-lk4-d8-v:bhsd"], "choose from contiguous, bshd"),
        (["--require", "flash"], "choose from math, cpu, default"),
        (["--guard", "contiguous"], "choose from contiguous-qkv, expand-mask, "),
        (["--device", "cuda"], "choose from cpu"),
        (["--backend", "mine:corect"], "choose from correct"),
        (["--backend", "nowhere:kernel"], "No module named 'nowhere'"),
        (["--guard", "mine:correct"], "must take an attention function"),
        (["--baseline", "typo.jsonl"], "typo.jsonl: No such file"),
        (["--shard", "0/2"], "I from 1 to N"),
        (["--timeout", "0"], "must be above 0"),
        (["--suite", "pr", "--case", FIVE_ROWS], "not both"),
    ],
)
def test_a_mistake_gets_one_line_and_exit_code_2(cli_here, tmp_path, words, message):
    cases = [] if {"--suite", "--case"} & set(words) else ["--case", FIVE_ROWS]
    done = cli_here("run", *cases, *words, "--out", "out")
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def test_a_mistake_in_known_issues_is_reported_before_a_worker_starts(cli_here, tmp_path, monkeypatch):
    monkeypatch.delattr("sdpa_harness.runner.session.Worker")
    (tmp_path / "known.toml").write_text("schema = 1\nissues = []")
    done = cli_here("run", "--known-issues", "known.toml")
    assert (done.returncode, done.stderr.startswith("sdpa-harness: known.toml: ")) == (2, True)


def test_every_field_of_a_request_is_set_by_an_option(cli_here, monkeypatch):
    options = "--suite c.jsonl --case c --backend b --guard m:g --device d --require b --gate m:g --fail-on fixed"
    options += " --baseline old --known-issues k.toml --shard 1/2 --timeout 5 --values real --repeat 2"
    options += " --where dtype=fp16 --label l --minutes 3 --model m:f --patch p:f --base main"
    requests = []
    monkeypatch.setattr("sdpa_harness.cli.run.Session", lambda request, **_: requests.append(request))
    cli_here("run", *options.split())
    (request,) = requests
    assert [each.name for each in fields(Request) if getattr(request, each.name) == each.default] == []
    assert (request.fail_on, request.timeout, list(map(str, request.known_issues))) == (["fixed"], 5, ["k.toml"])


def test_a_run_that_executes_nothing_exits_2(cli_here):
    done = cli_here("run", "--backend", "cpu", "--guard", "none", "--case", Case.of(v_layout="stride2").id)
    assert done.returncode == 2
    assert "cpu executed nothing" in done.stdout


@pytest.mark.slow  # It imports every library that has backends.
def test_list_backends_says_why_not(cli_here):
    rows = {line.split()[0]: line for line in cli_here("list", "backends").stdout.splitlines() if line.strip()}
    assert rows["cpu"].split()[1] == "yes"
    assert "no: needs a CUDA or ROCm device" in rows["flash"]


@pytest.mark.parametrize(("what", "shown"), [("cases", "v:packed_qkv"), ("suites", "smoke"), ("known-issues", "cpu-")])
def test_listing(cli_here, what, shown):
    done = cli_here("list", what)
    assert (done.returncode, shown in done.stdout) == (0, True)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--backend=flsh", "Did you mean flash?"),
        ("--backend=mine:corect", "Did you mean correct?"),
        ("--backend=mien:correct", "Did you mean mine?"),
        ("--guard=cast-mask+contigous-qkv", "Did you mean contiguous-qkv?"),
        ("--gate=repeat_kv", "Did you mean repeat-kv?"),
        ("--suite=Smoke", "Did you mean smoke?"),
        ("--where=kvlen=3", "Did you mean kv_len?"),
        ("--where=v_layout=paded", "Did you mean padded?"),
        ("--device=cdua", "Did you mean cuda?"),
        ("--device=rocm", "torch calls a GPU cuda"),
        ("--device=cuda", "no GPU for torch"),
    ],
)
def test_a_mistyped_name_gets_a_suggestion(cli_here, option, message):
    done = cli_here("run", option)
    assert (done.returncode, message in done.stderr, "AttributeError: module 'torch" in done.stderr) == (2, True, False)


def test_built_in_guards_run_on_a_users_kernel_only_when_named(cli_here, tmp_path):
    cases = [f"--case=fp32-b2-h3-lq4-lk4-d8-{layout}" for layout in ("q:bshd", "v:padded")]
    words = ["run", "--backend=mine:v_with_k_row_stride", "--backend=math", *cases, "--jobs=1"]
    cli_here(*words, "--out=new")
    own = [each for each in read_run(tmp_path / "new").results if each.backend != "math"]
    assert [(each.guard, each.fixed_by) for each in own] == [(None, ()), (None, ("contiguous-qkv",))]
    assert "contiguous-qkv is needed on mine:v_with_k_row_stride" in cli_here(*words, "--guard=all", "--out=old").stdout
    assert cli_here("compare", "old", "new").returncode == 0
