"""Counts, samples, forced backends, ranks, and the replay of a wrong call."""

import multiprocessing
import os
import re
import shlex
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sample_kernels
from folders import TESTS
from sdpa_harness import WrongCall, capture
from sdpa_harness.capturing.intercept import intercepting
from sdpa_harness.cli.capture import _replay_advice
from sdpa_harness.errors import UsageError
from warm_python import SOURCE_PATH

X = torch.randn(2, 2, 9, 16, generator=torch.Generator().manual_seed(0))
TORCHRUN = ["torch.distributed.run", "--standalone", "--nproc-per-node=2"]


class Layer(nn.Module):
    def __init__(self, scale=None):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, scale=self.scale)


def test_a_sample_has_each_new_signature_and_one_in_n_of_each_layer(path, lines, counts):
    model = nn.Sequential(Layer(), Layer())
    with capture(path, check=True, sample=4):
        for step in range(8):
            model(X[:, :, : 5 if step == 2 else 9])
    assert {line.module: line.judged for line in lines() if line.judged} == {"Sequential.0": 3, "Sequential.1": 3}
    assert str(counts()).endswith("not judged: 10 (10 because it is not in the sample)")


def test_keeping_going_sums_up_by_layer(path):
    model, steps = nn.Sequential(Layer(1.0), Layer(), Layer(1.0)), []
    with (
        pytest.raises(WrongCall) as raised,
        capture(path, check=True, keep_going=True),
        intercepting(lambda call: call.run(sample_kernels.unscaled)),
    ):
        steps.extend(model(X / 4) for _ in range(3))
    layer, total = str(raised.value).splitlines()
    assert (len(steps), layer.partition(". ")[0]) == (3, "Sequential.1: 3 of 3 judged calls are wrong")
    assert total == "calls seen: 9; judged: 9, and 3 are wrong; not judged: 0"


def test_a_forced_backend_gets_the_calls_that_it_supports(path, counts):
    with capture(path, check=True, backend="cpu"):
        F.scaled_dot_product_attention(X, X, X)
        F.scaled_dot_product_attention(X, X, X, dropout_p=0.5)
    assert (+counts().kernels, counts().judged) == ({"cpu": 1, "math": 1}, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"backend": "flahs"}, "flahs"), ({"sample": 0}, "from 1 on"), ({"keep_going": True}, "ask for the check")],
)
def test_bad_options_are_refused_before_a_file_is_touched(options, message, path):
    with pytest.raises(UsageError, match=message), capture(path, **options):
        pass
    assert not path.exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_is_counted(path, counts):
    with capture(path, check=True):
        F.scaled_dot_product_attention(X, X, X)
        if not (child := os.fork()):
            F.scaled_dot_product_attention(X, X, X, dropout_p=1.0)
            os._exit(0)
        os.waitpid(child, 0)
    assert (counts().seen, counts().judged, +counts().reasons) == (2, 1, {"it drops every weight": 1})


def replay(text):
    return shlex.split(re.search("replay: sdpa-harness (.*)", text)[1])


SWALLOWS_A_WRONG_CALL = """import contextlib, torch
x = torch.randn(1, 1, 32, 16)
with contextlib.suppress(Exception): torch.nn.functional.scaled_dot_product_attention(x, x, x, None, 0, True, scale=-1)
"""


def test_a_swallowed_wrong_call_fails_the_command_and_its_replay(cli, tmp_path):
    (tmp_path / "script.py").write_text(SWALLOWS_A_WRONG_CALL)
    done = cli("capture", "--check", "--", sys.executable, "script.py")
    assert done.returncode == 1
    assert "in script.py:3: fp32-b1-h1-lq32-lk32-d16" in done.stdout
    assert "known issue cpu-causal-nonpositive-scale" in done.stdout
    assert "real values" not in done.stdout
    assert cli(*replay(done.stdout)).returncode == 1


@pytest.mark.parametrize("values", [False, True])
def test_the_advice_says_when_a_fault_needs_the_real_values(values, cli, path, lines, tmp_path, monkeypatch):
    (tmp_path / "clips.py").write_text("import mine\nattention = lambda q, k, v: mine.correct(q, k, v.clamp(-50, 50))")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", SOURCE_PATH)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "mine", sample_kernels)
    with pytest.raises(WrongCall), capture(path, check=True, backend="clips:attention", values=values):
        F.scaled_dot_product_attention(X, X, 100 * X)
    advice = "\n".join(_replay_advice(next(line for line in lines() if line.wrong), path))
    if values:
        assert ("only with the real values" in advice, cli(*replay(advice)).returncode) == (True, 1)
    else:
        assert ("capture again with --values" in advice, "replay:" in advice) == (True, False)


def test_a_program_without_torch_is_left_alone_and_its_check_is_not_ok(cli):
    imports = "import sys; print([name for name in sys.modules if name.startswith(('torch', 'sdpa_'))])"
    done = cli("capture", "--check", "--", sys.executable, "-c", imports)
    first, *_, last = done.stdout.splitlines()
    assert (done.returncode, first) == (2, "[]")
    assert last.endswith("calls seen: 0; judged: 0; not judged: 0")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_blocks_of_all_ranks_make_one_capture(tmp_path, path, lines):
    context = multiprocessing.get_context("fork")
    all_started = context.Barrier(2)

    def run_rank(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        all_started.wait()
        with capture(path):
            Layer()(torch.ones(1, 1, 4 + rank, 8))

    with capture(path):  # This is no rank's, so the first job replaces it.
        Layer()(X)
    for _ in range(2):  # The second job replaces the capture of the first.
        ranks = [context.Process(target=run_rank, args=(rank,)) for rank in (0, 1)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
            assert process.exitcode == 0
    assert sorted(line.case for line in lines() if line.case) == ["fp32-b1-h1-lq4-lk4-d8", "fp32-b1-h1-lq5-lk5-d8"]
    assert [each.name for each in tmp_path.glob("*.jsonl")] == [path.name]


@pytest.mark.slow
def test_compiled_training_with_dropout_on_two_ranks(program, cli, tmp_path):
    pytest.importorskip("transformers")
    job = [*TORCHRUN, TESTS / "training_job.py"]
    plain, checked = program(*job), cli("capture", "--check", "--", sys.executable, "-m", *job)
    losses, checked_losses = (sorted(re.findall("losses of rank.*", each.stdout)) for each in (plain, checked))
    assert (len(losses), checked_losses) == (2, losses)
    last_line = "OK: calls seen: 12; judged: 12, and none is wrong; backwards judged: 12; not judged: 0"
    assert checked.stdout.splitlines()[-1] == last_line

    (tmp_path / "faulty.py").write_text(
        "import torch.nn.functional as F\ndef attention(q, k, v, **options):\n"
        "    return F.scaled_dot_product_attention(q, k, v.roll(int(q.shape[-1] == 16), 2), **options)"
    )
    options = ["--check", "--keep-going", "--backend=faulty:attention"]
    faulty = cli("capture", *options, "--", sys.executable, "-m", *job)
    assert faulty.returncode == 1
    assert re.findall(r"(\S+) +6 +6 +out\[", faulty.stdout) == ["BertForMaskedLM.bert.encoder.layer.1.attention.self"]
