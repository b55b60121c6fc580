"""A team's model and patch through the commands and pytest, with each check in a worker process."""

import csv
import re
import shlex
import shutil

import pytest

from folders import TESTS
from sdpa_harness.results.guard_verdicts import guard_verdicts
from sdpa_harness.results.runs import read_run

pytest_plugins = ["builders"]
pytestmark = pytest.mark.slow  # Each check of a model starts a process.

FAULTY = "--backend=team:wrong_on_a_strided_value"


@pytest.fixture(autouse=True)
def team(tmp_path):
    shutil.copy(TESTS / "team_models.py", tmp_path / "team.py")


@pytest.fixture
def run(cli_here, tmp_path):
    """Returns the finished command, with each backend's verdict as `verdicts`."""

    def run(*words, model="encoder", patch=None, out="out"):
        chosen = [f"--model=team:{model}"] * bool(model) + [f"--patch=team:{patch}"] * bool(patch)
        done = cli_here("run", *chosen, *words, f"--out={out}")
        assert (tmp_path / out / "results.jsonl").exists(), done.stderr
        done.run = read_run(tmp_path / out)
        done.verdicts = {each.backend.removeprefix("team:"): each.word for each in guard_verdicts(done.run)}
        return done

    return run


def test_a_patch_that_cures_the_model_is_needed_and_can_be_the_gate(run, cli_here, tmp_path):
    done = run(FAULTY, patch="contiguous")
    assert (done.returncode, done.verdicts) == (1, {"wrong_on_a_strided_value": "needed"})
    assert [(each.case, each.guard) for each in done.run.results] == [
        ("model:team:encoder", None),
        ("model:team:encoder", "team:contiguous"),
    ]
    for text in (done.stdout, (tmp_path / "out/report.md").read_text()):
        assert "n Encoder.layers.0: out[" in text.replace("`", "")
        assert "equal, bit for bit" in text
    assert cli_here("report", "out", "--gate=team:contiguous", "--out=page").returncode == 0
    row = next(csv.DictReader((tmp_path / "page/results.csv").read_text().splitlines()))
    assert (row["model"], row["dtype"]) == ("team:encoder", "")
    assert cli_here(*shlex.split(done.run.results[0].rerun)[1:]).returncode == 1


def test_a_global_patch_reaches_neither_an_unpatched_check_nor_the_reference(run):
    done = run(FAULTY, "--backend=default", "--patch=team:breaking_torch", patch="global_and_for_good")
    statuses = {(each.backend, each.guard): each.status for each in done.run.results}
    failing = [key for key, status in statuses.items() if status != "pass"]
    assert len(statuses) == 6
    assert failing == [("team:wrong_on_a_strided_value", guard) for guard in (None, "team:breaking_torch")]


def test_a_patch_that_acts_on_import_reaches_no_unpatched_check(run, tmp_path):
    (tmp_path / "on_import.py").write_text(
        "import team\n"
        "team.Attention.attend = lambda self, q, k, v, mask: team.SDPA(q, k, v.contiguous(), mask)\n"
        "def patch(model): pass"
    )
    done = run("--backend=default", FAULTY, "--patch=on_import:patch")
    assert done.verdicts == {"default": "not needed", "wrong_on_a_strided_value": "needed"}


def test_an_idle_patch_gets_no_advice_and_the_report_says_what_the_model_showed(run, cli_here):
    done = run(FAULTY, "--backend=default", patch="only_on_rocm")
    assert (done.returncode, set(done.verdicts.values())) == (1, {"idle"})
    assert "every check passed on default; 1 of 1 check failed on team:wrong_on_a_strided_value" in done.stdout
    assert not re.search("ineffective|not needed", done.stdout)
    assert "No verdict: team:only_on_rocm: idle" in cli_here("history", "out").stdout


def test_an_idle_patch_is_idle_on_a_kernel_that_crashes(run):
    assert run("--backend=team:aborting", patch="only_on_rocm").verdicts == {"aborting": "idle"}


def test_a_backend_that_never_ran_gives_no_advice(run):
    done = run("--backend=team:declining_everything", patch="contiguous")
    assert (done.returncode, done.verdicts) == (2, {"declining_everything": "untested"})


def test_a_model_that_no_backend_could_judge_makes_the_run_incomplete(run):
    done = run("--backend=default", "--guard=none", "--model=team:with_nan_weights")
    assert (done.returncode, "no backend executed model:team:with_nan_weights" in done.stdout) == (2, True)


def test_a_patch_that_drops_the_mask_fails_its_gate_though_every_call_is_right(run):
    done = run("--backend=default", "--gate=team:drop_mask", patch="drop_mask")
    assert (done.returncode, done.verdicts) == (1, {"default": "harmful"})
    assert "changes what the model computes" in done.stdout
    assert "--patch team:drop_mask" in done.run.results[1].rerun


def test_a_patch_that_turns_a_kernel_off_acts_on_the_backend_that_forces_it(run):
    done = run(patch="turn_off_fused_kernels")
    assert done.verdicts == {"cpu": "not needed", "default": "not needed", "math": "idle"}
    assert {each.kernel for each in done.run.results if each.guard} == {"math"}
    assert any(each.cost and each.cost.seconds for each in done.run.results)


@pytest.mark.parametrize(
    ("patch", "status", "words"),
    [
        ("raising", "error", "in raising: return model.config.sliding_window"),
        ("raising_in_the_forward", "error", "team.py:"),
        ("forgetting_the_decorator", "error", "needs @contextlib.contextmanager"),
        ("crashing", "crash", "died of signal 6"),
    ],
)
def test_a_patch_that_breaks_the_model_is_harmful_and_shows_its_own_frames(run, cli_here, patch, status, words):
    done = run("--backend=default", patch=patch)
    assert (done.returncode, done.verdicts, done.run.results[1].status) == (1, {"default": "harmful"}, status)
    assert words in done.stdout
    if status == "crash":
        assert "no single call of the model fails by itself" in cli_here("shrink", "out").stdout


def test_random_weights_are_the_same_in_every_check_or_the_run_is_incomplete(run):
    done = run("--guard=none", model="drawn_by_every_generator")
    assert (done.returncode, len({each.model.checksum for each in done.run.results})) == (0, 1)
    done = run("--guard=none", model="drawn_from_the_clock")
    assert done.returncode == 2
    assert "other weights or inputs" in done.stdout


def test_without_a_patch_the_built_in_guards_run_and_one_that_alters_nothing_is_idle(run):
    words = {each.guard: each.word for each in guard_verdicts(run("--backend=math").run)}
    assert (words["contiguous-qkv"], words["repeat-kv"]) == ("not needed", "idle")
    assert [each.fixed_by for each in run(FAULTY).run.results] == [("contiguous-qkv",)]


def test_a_built_in_guard_that_changes_the_model_fails_the_run_only_if_it_is_named(run):
    done = run("--backend=default", model="summing_over_padding")
    assert (done.returncode, "rescue-rows is harmful" in done.stdout) == (0, True)
    assert run("--backend=default", "--guard=rescue-rows", model="summing_over_padding").returncode == 1


def test_a_new_fall_to_math_is_a_change_against_the_baseline(run, cli_here, monkeypatch):
    words = ("--backend=default", "--guard=none")
    monkeypatch.setenv("FALLING", "0")
    assert "Encoder.layers.0 got math, not cpu: " in run(*words, model="falling_to_math").stdout
    assert cli_here("baseline", "update", "out").returncode == 0
    assert run(*words, "--fail-on=other-kernel", model="falling_to_math").returncode == 0
    monkeypatch.setenv("FALLING", "02")
    done = run(*words, "--fail-on=other-kernel", model="falling_to_math")
    assert done.returncode == 1
    assert "Encoder.layers.2 fell back to MATH" in done.stdout


def test_only_the_baseline_can_accept_a_wrong_model(run, cli_here, tmp_path):
    (tmp_path / "known.toml").write_text(
        'schema = 1\n[[issue]]\nid = "ours"\nexplanation = "."\nfindings = ["mismatch"]\n'
        'backends = ["team:wrong_on_a_strided_value"]'
    )
    words = (FAULTY, "--guard=none", "--known-issues=known.toml")
    done = run(*words)
    assert (done.returncode, done.run.results[0].known) == (1, "ours")
    cli_here("baseline", "update", "out")
    assert run(*words).returncode == 0


def test_a_model_runs_beside_a_suite_and_the_patch_acts_on_the_model_alone(run):
    done = run("--backend=default", "--case=fp32-b1-h1-lq4-lk4-d8", "--model=team:generating", patch="contiguous")
    assert [(each.case, bool(each.guard)) for each in done.run.results] == [
        ("fp32-b1-h1-lq4-lk4-d8", False),
        *((f"model:team:{name}", is_patched) for name in ("encoder", "generating") for is_patched in (False, True)),
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--patch=team:contiguous"], "a patch acts on a model; name one with --model"),
        (["--model=llama"], "named as module:function"),
        (["--model=team:encodr"], "cannot load the model team:encodr"),
        (["--model=team:encoder", "--patch=contiguous-qkv"], "a patch is named as module:function"),
        (["--model=team:encoder", "--gate=team:raising"], "a function that takes a model is a --patch"),
        (["--model=team:missing_its_weights"], "team.py:"),
    ],
)
def test_a_mistake_is_refused_before_any_check(cli_here, words, message):
    done = cli_here("run", *words)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_shrink_reduces_the_first_wrong_call_as_the_patch_makes_it(run, cli_here, tmp_path):
    (tmp_path / "worse.py").write_text(
        "import team\n"
        "patch = team._replacing_attend(lambda q, k, v, mask: team.SDPA(q, k.mT.contiguous().mT, v.contiguous(), mask))"
    )
    done = cli_here("shrink", "model:team:encoder", FAULTY, "--patch=worse:patch")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"smallest case: \S*-lk33-", done.stdout)
    run(FAULTY, "--guard=none")
    assert "V's row stride to differ from K's" in cli_here("shrink", "out").stdout


BIG, SMALL = "--case=fp32-b1-h2-lq40-lk40-d8-v:padded", "--case=fp32-b1-h1-lq20-lk40-d8-v:padded"


def test_a_decorator_is_idle_below_the_size_at_which_it_engages(run):
    done = run(SMALL, FAULTY, "--backend=default", "--guard=team:chunking_decorator", model=None)
    assert set(done.verdicts.values()) == {"idle"}
    assert "calls of up to 800 scores" in done.stdout
    done = run(SMALL, BIG, FAULTY, "--backend=default", "--guard=team:chunking_decorator", model=None)
    assert done.verdicts == {"default": "not needed", "wrong_on_a_strided_value": "ineffective"}


def test_a_decorator_that_upcasts_is_said_to_change_results(run):
    done = run(BIG, "--backend=math", "--guard=team:upcasting_decorator", model=None)
    assert "changes right outputs within rounding: 1 of 1 on math" in done.stdout
    assert "equal, bit for bit" in run(BIG, "--backend=cpu", "--guard=contiguous-qkv", model=None).stdout


TESTS_OF_A_TEAM = """
import pytest, team
from sdpa_harness import assert_model_conforms

KERNEL = team.wrong_on_a_strided_value

def test_as_it_ships():
    assert_model_conforms(team.encoder, patch=team.contiguous, backend=KERNEL)

def test_a_local_model():
    assert_model_conforms(lambda device: team.generating(device))

def test_a_patch_that_does_not_engage():
    assert_model_conforms("team:training", patch="team:only_on_rocm", backend=KERNEL)
"""


@pytest.mark.parametrize("workers", ["0", "2"])
def test_pytest_judges_the_model_as_it_ships_and_stores_the_same_verdict(run_pytest, cli, tmp_path, workers):
    done = run_pytest(TESTS_OF_A_TEAM, "--sdpa-out=out", "-n", workers)
    assert (done.returncode, "1 failed, 2 passed" in done.stdout) == (1, True), done.stdout
    assert "in Encoder.layers.0: out[" in done.stdout
    words = {each.word for each in guard_verdicts(read_run(tmp_path / "out"))}
    assert words == {"needed", "idle", "untested"}
    assert "FAILED: 1 of 5 executed" in cli("report", "out").stdout


def test_pytest_shards_share_out_the_models_and_can_be_merged(run_pytest, cli):
    models = ["encoder", "bf16_encoder", "long_encoder", "fp64_encoder"]
    source = TESTS_OF_A_TEAM.partition("def ")[0] + "".join(
        f"def test_{name}(): assert_model_conforms('team:{name}', patch=team.while_entered, backend=KERNEL)\n"
        for name in models
    )
    for shard in (1, 2):
        assert run_pytest(source, f"--sdpa-shard={shard}/2", f"--sdpa-out=part{shard}").returncode == 0
    assert cli("merge", "part1", "part2", "--out=whole").returncode == 0
    assert "OK: nothing new is wrong in 4 executed checks" in cli("report", "whole").stdout
