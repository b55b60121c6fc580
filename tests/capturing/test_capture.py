import dataclasses
import shlex
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import sample_kernels
from builders import check_here
from folders import TESTS
from sdpa_cases import Case, CaseError, captured, suite
from sdpa_cases.suites.own import from_capture
from sdpa_harness import WrongCall, capture
from sdpa_harness.backends.torch_kernels import HAS_GQA
from sdpa_harness.capturing import files
from sdpa_harness.capturing.intercept import intercepting
from sdpa_harness.errors import UsageError
from sdpa_harness.results.runs import read_run

X = torch.randn(2, 3, 17, 16)


def call_of(case, attention=F.scaled_dot_product_attention):
    inputs = case.inputs()
    out = attention(inputs.q, inputs.k, inputs.v, **inputs.options)
    if inputs.leaves:
        torch.autograd.grad(out, list(inputs.leaves.values()), inputs.grad_out)
    return inputs


def layouts_of(inputs):
    tensors = [inputs.q, inputs.k, inputs.v, inputs.options.get("attn_mask"), inputs.grad_out]
    storages = [each.untyped_storage().data_ptr() for each in tensors[:3]]
    return (
        [
            each is not None and (each.shape, each.stride(), each.storage_offset() % 1024, each.dtype)
            for each in tensors
        ],
        [each is not None and each.requires_grad for each in tensors],
        [storages.index(each) for each in storages],
        {name: value for name, value in inputs.options.items() if name != "attn_mask"},
    )


UNUSUAL = [
    Case.of(q_layout="1632x16x96x1.a", v_layout="1632x16x96x1.a+48"),
    Case.of(mask="holes", mask_shape="b1qk", mask_layout="0x289x17x1"),
    Case.of(rank=3, batch=1, k_layout="bshd", mask="padding", mask_shape="1k"),
    Case.of(broadcast="kv_heads"),
    Case.of(broadcast="q_batch", kv_heads=1),
    Case.of(q_len=0, kv_len=4),
]


def test_a_replay_has_the_shapes_strides_offsets_sharing_and_mask_of_the_call(path):
    plain = (case for case in suite("smoke") if case.problem.invalid == "none" and case.problem.mask_shape != "k")
    replayable = [case for case in plain if case.problem.rank < 5 and case.problem.mask_type != "causal_bias"]
    for case in [*UNUSUAL, *replayable[::3]]:
        if case.problem.kv_heads != case.problem.heads and not HAS_GQA:
            continue
        with capture(path, values=True):  # Otherwise a mask with holes is drawn anew.
            inputs = call_of(case)
        replayed = list(from_capture(str(path), "generated"))[-1].inputs()
        assert layouts_of(replayed) == layouts_of(inputs), case
        if "attn_mask" in inputs.options:
            ours, theirs = (each.options["attn_mask"].detach() for each in (replayed, inputs))
            assert torch.equal(*(each if each.dtype == torch.bool else each.clamp(max=-100) for each in (ours, theirs)))


def test_real_values_come_back_and_are_judged(path):
    mask = "dead_rows" if torch.__version__ >= "2.5" else "holes"  # Before that, a row without a key gave NaN.
    case = Case.of(dtype="bf16", values="large", mask=mask, grads="qkv", v_layout="packed_qkv")
    with capture(path, values=True):
        inputs = call_of(case)
    real = suite(path)[-1]
    assert all(torch.equal(real.inputs().views[name], view) for name, view in inputs.views.items())
    assert check_here("cpu", **real.axes()).status == "pass"
    assert check_here(sample_kernels.v_with_k_row_stride, **real.axes()).status == "fail"
    shutil.rmtree(captured.values_folder(path))
    with pytest.raises(CaseError, match="is missing; copy that folder"):
        suite(path)
    assert [each.problem.data for each in from_capture(str(path), "generated")] == ["", ""]


def test_calls_in_other_threads_and_in_multi_head_attention_are_named(path):
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    with capture(path):
        thread = threading.Thread(target=model, args=(X[0],))
        thread.start()
        thread.join()
        with torch.inference_mode(), torch.autocast("cpu"):
            F.scaled_dot_product_attention(X, X, X)
    F.scaled_dot_product_attention(X, X, X, is_causal=True)
    (_, layers), (plain, [line]) = from_capture(str(path)).items()
    assert layers == [f"TransformerEncoder.layers.{number}.self_attn" for number in (0, 1)]
    assert (plain.id, line.partition(":")[0]) == ("bf16-b2-h3-lq17-lk17-d16", "test_capture.py")


def test_the_live_check_changes_no_gradient(path):
    def gradient():
        x = X.clone().requires_grad_()
        (F.scaled_dot_product_attention(x, x, x, is_causal=True) * x).sum().backward()
        return x.grad

    with capture(path, check=True):
        checked = gradient()
    torch.testing.assert_close(checked, gradient())


def test_the_live_check_stops_at_a_wrong_forward_a_wrong_backward_and_bad_input(path):
    def wrong_call(case, attention=F.scaled_dot_product_attention):
        with (
            pytest.raises(WrongCall) as raised,
            capture(path, check=True),
            intercepting(lambda call: call.run(attention)),
        ):
            call_of(case)
        return str(raised.value)

    assert "out[" in wrong_call(Case.of(), sample_kernels.unscaled)
    doubles_dv = lambda q, k, v: sample_kernels.correct(q, k, 2 * v - v.detach())  # noqa: E731
    assert "dv[" in wrong_call(Case.of(grads="qkv"), doubles_dv)
    with pytest.raises(WrongCall, match="k holds NaN or infinity before this call"), capture(path, check=True):
        F.scaled_dot_product_attention(X, X * torch.nan, X)


def test_the_live_check_accepts_unusual_but_right_programs(path):
    @dataclasses.dataclass
    class Unhashable(nn.Module):
        def __post_init__(self):
            super().__init__()

        def forward(self, q):
            return F.scaled_dot_product_attention(q, X, X)

    q = X.clone().requires_grad_()
    with capture(path, check=True), sdpa_kernel(SDPBackend.MATH):
        (gradient,) = torch.autograd.grad(Unhashable()(q).square().sum(), q, create_graph=True)
        gradient.square().sum().backward()
        (out := Unhashable()(q)).register_hook(lambda grad: 2 * grad)
        out.sum().backward()
        torch.autograd.functional.jacobian(lambda q: Unhashable()(q)[0, 0, 0], q, vectorize=True)
    assert {name for names in from_capture(str(path)).values() for name in names} == {"Unhashable"}


def test_overflow_from_loss_scaling_is_no_wrong_call(path):
    q, k, v = (each.half().requires_grad_() for each in (X, X.flip(2), 8 * X.flip(1)))
    with capture(path, check=True):
        F.scaled_dot_product_attention(q, k, v, is_causal=True).backward(14000 * X.flip(0).half().clamp(-4, 4))
    assert not k.grad.isfinite().all()


def test_an_earlier_capture_survives_a_program_that_records_nothing(path):
    with capture(path, values=True):
        call_of(Case.of())
    with pytest.raises(ZeroDivisionError), capture(path):
        _ = 1 / 0
    assert suite(path)[0].inputs().q.shape == X.shape
    with capture(path, values=True):
        call_of(Case.of(q_len=3))
    assert len(list(captured.values_folder(path).iterdir())) == 1


def test_no_other_file_is_overwritten(path):
    path.write_text("print('my script')")
    with pytest.raises(UsageError, match="only a capture is overwritten"), capture(path):
        pass
    assert path.read_text() == "print('my script')"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "the file is empty"),
        (lambda text: text[: text.index("-lq17")], "line 2: Input data was truncated"),
        (lambda text: text.replace('"schema":1', '"schema":7'), "has schema 7"),
        (lambda text: text.replace('"capture"', '"run"'), "is no capture: line 1: found a run"),
        (lambda text: text.replace("-lq17", "-lq18"), "not of the shape"),
        (lambda text: text.replace("-d16", "-d16-data:../x"), "data must be as a capture names it"),
        (lambda text: text.splitlines()[0], "holds no call"),
    ],
)
def test_a_damaged_capture_is_refused(path, damage, message):
    with capture(path):
        call_of(Case.of(mask="holes"))
    path.write_text(damage(path.read_text()))
    with pytest.raises(CaseError, match=message):
        suite(path)


def test_a_capture_of_schema_1_still_opens():
    cases = suite(TESTS / "schema_1/capture.jsonl")
    assert [check_here("math", **case.axes()).status for case in cases] == ["pass", "pass"]
    assert cases[0].inputs().options["attn_mask"].sum(-1).flatten().tolist() == [3, 1]
    captured.opened.clear()


def test_views_of_one_buffer_must_not_overlap():
    with pytest.raises(CaseError, match="no element in common"):
        Case.of(q_layout="1632x16x96x1.a", v_layout="1632x16x96x1.a+47")


SCRIPT = """
import os, sys
assert "torch" not in sys.modules
import sdpa_harness.guards  # it imports torch, and must finish before the recorder loads
import torch

class Layer(torch.nn.Module):
    def forward(self, packed, mask):
        q, k, v = packed.transpose(1, 3).unbind(2)
        return torch.nn.functional.scaled_dot_product_attention(q, k.clone(), v, mask)

Layer()(torch.randn(2, 9, 3, 4, 16), torch.rand(2, 1, 1, 9) > 0.3)
if sys.argv[1:] == ["--crash"]:
    os.abort()
"""


def test_a_program_is_captured_up_to_its_crash_and_replayed_elsewhere(cli, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = cli("capture", "--", sys.executable, "script.py", "--crash")
    assert (done.returncode, "died of signal 6" in done.stdout) == (2, True)
    (tmp_path / "capture.jsonl").rename(tmp_path / "moved.jsonl")
    words = ["run", "--suite", "moved.jsonl", "--backend", "mine:v_with_k_row_stride"]
    done = cli(*words, "--gate", "contiguous-qkv", "--out", "out", "--details")
    assert (done.returncode, "made by Layer" in done.stdout) == (0, True)
    bare, guarded = read_run(tmp_path / "out").results
    assert guarded.cost.added_bytes > 0
    assert cli(*shlex.split(bare.rerun)[1:]).returncode == 1


@pytest.mark.skipif(torch.__version__ < "2.8", reason="torch does not show its saved-tensor hooks")
@pytest.mark.parametrize(("pin_memory", "autograd"), [(True, "save_on_cpu"), (False, "plain")])
def test_offloading_that_changes_the_strides_is_part_of_the_case(path, pin_memory, autograd):
    x = X.clone().requires_grad_()
    with capture(path, check=True, values=True):
        with torch.autograd.graph.save_on_cpu(pin_memory=pin_memory):
            out = F.scaled_dot_product_attention(x, x, x)
        out.sum().backward()
    (case,) = (each for each in suite(path) if each.problem.grads)
    assert (case.problem.autograd, check_here("default", **case.axes()).status) == (autograd, "pass")


def test_threads_that_make_the_first_calls_at_once_are_all_counted(tmp_path):
    def count(draft, barrier):
        barrier.wait()
        draft.count("layer", "cpu", files.WRONG)

    for _ in range(30):
        with files.replacing(tmp_path / "calls.jsonl") as (draft, lines), ThreadPoolExecutor(8) as pool:
            list(pool.map(count, [files.Draft(draft.path)] * 8, [threading.Barrier(8)] * 8))
        assert [line.failed for line in lines] == [8]
