"""Each kernel here is wrong on one narrow path alone, and a built-in suite must reach that path."""

import ctypes
import functools
import inspect
import itertools
import math

import pytest
import torch

from builders import Untimed, kinds
from sample_kernels import correct
from sdpa_cases import Case, suite
from sdpa_cases.values import torch_dtype
from sdpa_harness import packed
from sdpa_harness.backends.loading import BUILT_IN
from sdpa_harness.backends.user import LibraryBackend
from sdpa_harness.checks.calls import Setup
from sdpa_harness.checks.check import Check
from sdpa_harness.checks.pipeline import run_check
from sdpa_harness.results.runs import read_run
from sdpa_harness.selftest.paged import Paged
from sdpa_harness.selftest.planted import FAULTS
from sdpa_harness.targets import Target

CPU = torch.device("cpu")
cases_of = functools.cache(suite)


def checked(kernel, case, repeat=0):
    return run_check(Setup.load(Check(case, Target.of(kernel)), CPU, Untimed, repeat))


def wrong_where(applies, tensor="out"):
    """Off by 10% in the output or in dV, where `applies` holds of the call."""

    def kernel(query, key, value, **options):
        if not applies(query, key, value, options.get("attn_mask"), options.get("is_causal")):
            return correct(query, key, value, **options)
        if tensor == "dv":
            return correct(query, key, value + (value - value.detach()) / 10, **options)
        return correct(query, key, value, **options) * 1.1

    return kernel


def assert_caught(kernel, name, could_show):
    """`could_show` only spares the time of the cases that are of other sizes."""
    candidates = [case for case in cases_of(name) if could_show(case.problem)]
    candidates.sort(key=lambda case: math.prod(case.problem.score_shape) * case.problem.head_dim)
    assert any(checked(kernel, case).status == "fail" for case in candidates)
    assert checked(kernel, Case.of(requests="3x5" * hasattr(kernel, "prepare"))).status == "pass"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("broadcast", [(True, False), (False, True)])
def test_inference_for_few_queries_with_a_mask_broadcast_one_way(dtype, broadcast):
    def applies(q, k, v, mask, causal):
        is_inference = not (q.requires_grad or k.requires_grad or v.requires_grad)
        fits = q.dtype == dtype and q.shape[2] <= 8 and q.shape[3] == 64 and min(q.shape[:2]) > 1
        return is_inference and fits and mask is not None and tuple(size == 1 for size in mask.shape[:2]) == broadcast

    def could_show(p):
        fits = torch_dtype(p.dtype) == dtype and p.head_dim == 64 and p.q_len <= 8 and min(p.batch, p.heads) > 1
        return fits and p.mask != "none" and tuple(letter == "1" for letter in p.mask_shape[:2]) == broadcast

    assert_caught(wrong_where(applies), "pr", could_show)


@pytest.mark.parametrize("grads", ["", "qkv"])
@pytest.mark.parametrize("is_inference", [lambda q: not q.requires_grad, lambda q: not torch.is_grad_enabled()])
def test_every_case_reaches_the_inference_path(grads, is_inference):
    result = checked(wrong_where(lambda q, *_: is_inference(q)), Case.of(grads=grads))
    assert ("mismatch", "out") in kinds(result)
    assert not grads or all(each.in_inference and each.call == Case.of().id for each in result.findings)


def test_a_kernel_that_declines_gradients_is_still_judged_in_inference():
    def kernel(query, key, value, factor):
        if query.requires_grad:
            raise NotImplementedError("no backward")
        return correct(query, key, value) * factor

    statuses = [checked(functools.partial(kernel, factor=each), Case.of(grads="qkv")).status for each in (1, 1.1)]
    assert statuses == ["unsupported", "fail"]


@pytest.mark.parametrize(
    ("dtype", "dim", "causal", "rows"),
    [(torch.float32, 80, True, 64), (torch.bfloat16, 112, False, 64), (torch.float16, 72, True, 133)],
)
def test_the_head_dims_of_models(dtype, dim, causal, rows):
    kernel = wrong_where(
        lambda q, k, v, mask, is_causal: (q.dtype, q.shape[2:], bool(is_causal)) == (dtype, (rows, dim), causal)
    )
    assert_caught(kernel, "pr", lambda p: (torch_dtype(p.dtype), p.head_dim, p.q_len) == (dtype, dim, rows))


@pytest.mark.parametrize("dims", [(128, 96), (192, 128), (576, 512)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_pairs_of_head_dims_in_the_backward(dims, dtype):
    kernel = wrong_where(lambda q, k, v, *_: (q.dtype, q.shape[3], v.shape[3]) == (dtype, *dims), "dv")
    assert_caught(kernel, "pr", lambda p: (torch_dtype(p.dtype), p.head_dim, p.v_dim) == (dtype, *dims) and p.grads)


def test_a_head_dim_of_zero():
    def kernel(query, key, value, factor, **options):
        q, k = (each if each.shape[3] else each.new_zeros(*each.shape[:3], 1) for each in (query, key))
        return correct(q, k, value, **options) * (1 if query.shape[3] else factor)

    assert_caught(functools.partial(kernel, factor=0), "pr", lambda p: not p.head_dim)
    empty = [case for case in cases_of("pr") if not case.problem.head_dim]
    assert {checked(functools.partial(kernel, factor=1), case).status for case in empty} == {"pass"}


@pytest.mark.parametrize("limit", [2**15, 2**16])
def test_a_mask_on_long_keys(limit):
    def kernel(query, key, value, attn_mask=None, **options):
        if attn_mask is not None and key.shape[2] > limit:  # The index of a key in the mask wraps.
            attn_mask = attn_mask[..., torch.arange(key.shape[2]) % limit]
        return correct(query, key, value, attn_mask=attn_mask, **options)

    assert_caught(kernel, "pr", lambda p: limit < p.kv_len < 2 * limit and p.mask != "none")


@pytest.mark.parametrize(("group", "keys"), [(16, range(241, 256)), (7, range(497, 512))])
def test_real_groupings_dense_and_packed(group, keys):
    dense = wrong_where(lambda q, k, *_: q.shape[1] == group * k.shape[1] and k.shape[2] in keys)
    assert_caught(dense, "pr", lambda p: p.heads == group * p.kv_heads and p.q_len == 1 and p.kv_len in keys)

    class Wrong(Paged):
        def rows(self, batch):
            return [
                (row, tokens, count - (self.is_grouped and count in keys)) for row, tokens, count in super().rows(batch)
            ]

        def __call__(self, query, key, *rest):
            self.is_grouped = query.shape[1] == group * key.shape[-2]
            super().__call__(query, key, *rest)

    assert_caught(packed()(Wrong()), "decode", lambda p: p.heads == group * p.kv_heads and {*p.key_lengths} & {*keys})


def test_far_addresses_in_a_paged_cache():
    assert_caught(packed()(FAULTS["paged/block-offset-wraps"]()), "huge", lambda p: p.axis("far"))
    assert {checked(packed()(Paged()), case).status for case in cases_of("huge") if case.axis("far") == 31} == {"pass"}


def fast_path_of_onnx(query, key, value, attn_mask=None, *, past=0, scores=None, report, **options):
    """Half precision with a past and a bool mask takes a kernel that ignores the mask, unless scores are asked for."""
    is_fast = query.dtype == torch.float16 and past and not scores and attn_mask.dtype == torch.bool
    report |= {"present_key": key, "present_value": value}
    return correct(query, key, value, attn_mask=None if is_fast else attn_mask, enable_gqa=True)


def test_the_fast_path_of_onnx():
    backend = LibraryBackend("fast", "", f"{__name__}:fast_path_of_onnx", BUILT_IN["onnxruntime"].support)
    case = Case.from_id("fp16-b1-h1-lq1-lk4-d64-mask:padding-past3")
    assert case in cases_of("onnx")
    each_dtype = (case, Case.of(**case.axes() | {"dtype": "fp32"}))
    results = [run_check(Setup(Check(each, Target("fast")), backend, None, CPU, Untimed)) for each in each_dtype]
    assert [each.status for each in results] == ["fail", "pass"]


def racing(tensor, corrupt):
    calls = itertools.count()

    def kernel(query, key, value):
        out, is_unlucky = correct(query, key, value), next(calls) % 100 == 99
        if is_unlucky and tensor == "dq":
            query.register_hook(lambda gradient: corrupt(gradient) if next(once) == 0 else None)
        return corrupt(out) if is_unlucky and tensor == "out" else out

    once = itertools.count()
    return kernel


@pytest.mark.parametrize(
    ("tensor", "corrupt", "is_wrong"),
    [
        ("out", lambda out: out * (1 + 2**-22), True),
        ("out", lambda out: out * torch.nan, True),
        ("dq", lambda gradient: gradient * 1.1, True),
        ("dq", lambda gradient: gradient * (1 + 2**-22), False),  # Atomics may reorder a sum.
    ],
)
def test_a_race_shows_only_with_many_repeats(tensor, corrupt, is_wrong):
    case = Case.of(batch=1, heads=1, grads="q" * (tensor == "dq"))
    assert checked(racing(tensor, corrupt), case).status == "pass"
    assert kinds(checked(racing(tensor, corrupt), case, repeat=120)) == (
        {("not_repeatable", tensor)} if is_wrong else set()
    )


RACE = """
import itertools
import math
from mine import correct

calls = itertools.count()

def attention(query, key, value):
    return correct(query, key, value) + (next(calls) % 300 == 299) * 1e-6
"""


def test_repeat_from_the_command_line_is_kept_for_the_rerun(cli, tmp_path):
    (tmp_path / "race.py").write_text(RACE)
    done = cli("run", "--case=fp32-b1-h1-lq4-lk4-d8", "--backend=race:attention", "--repeat=400", "--out=out")
    (result,) = read_run(tmp_path / "out").results
    assert (done.returncode, kinds(result)) == (1, {("not_repeatable", "out")})
    assert result.rerun.endswith("--repeat 400")


def loads_whole_tiles(query, key, value, **options):
    """It reads the last tile of 64 keys whole, and then uses only the real ones."""
    last_head = key[-1, -1]
    ctypes.string_at(last_head.data_ptr(), -(-len(last_head) // 64) * 64 * last_head.stride(0) * key.element_size())
    return correct(query, key, value, **options)


def test_a_read_past_the_end_that_changes_no_value(cli, tmp_path):
    case = next(case for case in cases_of("smoke") if case.problem.fenced and case.problem.kv_len % 64 > 8)
    unfenced = Case.of(**case.axes() | {"fenced": False, "kv_len": 127, "q_len": 5})
    (tmp_path / "tiles.py").write_text(
        f"import ctypes\nfrom mine import correct\n{inspect.getsource(loads_whole_tiles)}"
    )
    cli(
        "run",
        f"--case={case.id}",
        f"--case={unfenced.id}",
        "--backend=tiles:loads_whole_tiles",
        "--guard=none",
        "--out=out",
    )
    assert {each.case: each.status for each in read_run(tmp_path / "out").results} == {
        case.id: "crash",
        unfenced.id: "pass",
    }
