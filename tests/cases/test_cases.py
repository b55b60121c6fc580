import hashlib
import re
import shlex

import pytest
import torch
from hypothesis import given

from sdpa_cases import Case, CaseError, grid
from sdpa_cases.axes import DEFAULTS
from sdpa_cases.facts import MASKS_WITHOUT_HIDDEN_ROWS
from sdpa_cases.masks import visible_keys
from sdpa_cases.suites.families import MODERNBERT
from strategies import cases


def tensors(case, device="cpu"):
    inputs = case.inputs(device)
    found = {
        "q": inputs.q,
        "k": inputs.k,
        "v": inputs.v,
        "mask": inputs.options.get("attn_mask"),
        "grad_out": inputs.grad_out,
    }
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def content_of(case):
    return b"".join(tensor.detach().float().contiguous().numpy().tobytes() for tensor in tensors(case).values())


@pytest.mark.parametrize(
    ("axes", "own"), [({}, []), ({"past": 3}, ["past"]), ({"requests": "1x4"}, ["block"]), ({"model": "t5"}, ["model"])]
)
def test_a_kind_has_only_its_own_axes_and_the_others_read_as_their_defaults(axes, own):
    case = Case.of(**axes)
    assert [name for name in ("past", "block", "model") if name in vars(case.problem)] == own
    for name in ("past", "block", "model"):
        assert case.axis(name) == case.axes()[name] == axes.get(name, DEFAULTS[name])


def test_an_id_interleaves_the_axes_of_a_kind_with_the_common_ones():
    case_id = (
        "fp16-b2-h3-lq5-lk9-d16-mask:holes-andcausal-mkeys4-softcap:2-lse-past3-lengths:ragged-rotary:half-opset24"
        "-prescaled-seed1"
    )
    assert Case.from_id(case_id).id == case_id
    assert Case.from_id("fp32-b2-h3-lq17-lk17-d16-past0-rotary:none-block0") == Case.of()


@pytest.mark.parametrize("mask", MASKS_WITHOUT_HIDDEN_ROWS)
def test_masks_that_are_said_to_hide_no_row_hide_none(mask):
    shapes = ["bhqk", "b11k", "bhq1", "1h11", "qk", "k", "1"]
    for case in grid(mask=mask, mask_shape=shapes, batch=5, q_len=[1, 3, 140], kv_len=[1, 2, 3, 128, 129, 140]):
        assert visible_keys(case.problem).any(-1).all(), case.id


def test_ids_and_values_stay_as_released():
    case_id = (
        "bf16-b2-h4-hkv2-lq5-lk7-d8-dv4-scale:-0.5-mask:holes-mtype:additive-mshape:b1qk-fill:-1e4-grad:qkv"
        "-krep:h-seed3-q:bshd-k:expanded-v:packed_kv-m:padded-do:sbhd"
    )
    case = Case.from_id(case_id)
    assert case.id == case_id
    assert hashlib.sha256(content_of(case)).hexdigest()[:16] == "f803516bd3020ff1"


def test_overlapping_and_huge_values_stay_as_released():
    case_ids = (
        "bf16-b2-h2-lq5-lk7-d16-mask:holes-mtype:additive-mshape:qk-k:overlapping-m:1x1",
        "bf16-b5-h2-lq5-lk7-d16-huge-mask:holes-grad:qkv",
    )
    content = b"".join(content_of(Case.from_id(case_id)) for case_id in case_ids)
    assert hashlib.sha256(content).hexdigest()[:16] == "eded683c7f1b8cd2"


def test_each_kind_of_values_stays_as_released():
    kinds = ("normal", "large", "negative", "overflow", "negative_overflow", "wide", "offset", "pick", "pair", "count")
    content = b"".join(content_of(Case.of(dtype="bf16", q_len=9, kv_len=21, values=kind)) for kind in kinds)
    assert hashlib.sha256(content).hexdigest()[:16] == "bd356dd316e05e68"


@pytest.mark.parametrize(
    ("case_id", "message"),
    [
        ("fp8-b1-h1-lq1-lk1-d8", "choose from fp16, bf16, fp32, fp64"),
        ("fp16-b1-h1-lq1-lk1-d8-v:bhsd", "choose from contiguous, bshd"),
        ("fp16-b1-h1-lq1-lk1-d8-casual", "unknown part 'casual'; choose from model:, bN"),
        ("fp16-b1-h1-lq1-lk1-d8-causal1", "unknown part 'causal1'"),
        ("fp16-b1-h1-lq1", "missing lkN, dN"),
        ("fp16-b1-b2-h1-lq1-lk1-d8", "batch is given twice"),
        ("fp16-b1-h1-lq1-lk1-d8-dv0", "v_dim must be at least 1"),
        ("fp16-b1-h0-lq1-lk1-d8", "heads must be a whole number from 1"),
        ("fp16-b1-h1-lq1-lk1-d8-v:8x8x1", "needs 4 strides"),
        ("fp16-b1-h1-lq1-lk1-d8-v:8x8x8x1+", "or strides such as"),
        ("fp16-b2-h1-lq1-lk1-d8-v:4000000000x8x8x1", "needs the axis huge"),
        ("fp16-b1-h1-lq4-lk4-d8-vover:bshd", "a layout in which elements overlap"),
        ("fp16-b1-h1-lq4-lk4-d8-vover:0x0x2x1-v:0x0x4x1", "v_overlap must name it"),
        ("fp16-b1-h1-lq4-lk4-d8-krep:l-k:overlapping", "only dims of stride 0"),
        ("fp16-b2-h1-lq1-lk1-d8-rank3", "needs batch 1"),
        ("fp16-b1-h1-lq1-lk1-d8-rank3-mask:all", "at most 3 dims"),
        ("fp16-b1-h4-hkv2-lq1-lk1-d8-broadcast:kv_heads", "takes the place of GQA"),
        ("fp16-b1-h1-lq3-lk2-d8-mask:lower_right-mtype:causal_bias", "more queries than keys"),
        ("fp16-b1-h1-lq1-lk1-d8-autograd:func", "autograd needs grads"),
        ("fp16-b1-h1-lq1-lk1-d8-huge-values:pick", "a huge case does not go with the values 'pick'"),
        ("fp16-b1-h3-hkv2-lq1-lk1-d8", "must divide"),
        ("fp16-b1-h1-lq1-lk1-d8-scale:big", "scale must be a number"),
        ("fp16-b1-h1-lq1-lk1-d8-scale:nan", "scale must be finite"),
        ("fp16-b1-h1-lq1-lk1-d8-causal-mask:holes", "either is_causal or a mask"),
        ("fp16-b1-h1-lq1-lk1-d8-mask:holes-mshape:bqk", "mask_shape must be bhqk, hqk, qk or k"),
        ("fp16-b1-h1-lq1-lk1-d8-mask:holes-mtype:additive-fill:-1e9", "does not fit fp16"),
        ("fp16-b1-h1-lq1-lk1-d8-m:padded", "needs a mask"),
        ("fp16-b1-h1-lq1-lk1-d8-k:expanded", "needs k_repeats"),
        ("fp16-b1-h1-lq999999-lk999999-d8", "at most 4,294,967,296"),
        ("fp16-b1-h1-lq1-lk1-d8-values:wide", "do not fit fp16"),
        ("fp16-b1-h1-lq1-lk1-d8-dropout:1", "below 1"),
        ("fp16-b1-h1-lq1-lk1-d8-grad:m", "needs a mask of the type additive"),
        ("fp16-b1-h1-lq1-lk4-d8-invalid:long_mask", "needs a mask with a key dim"),
        ("fp16-b1-h1-lq1-lk1-d8-after-fp16", "missing bN"),
        ("fp16-b1-h1-lq1-lk4-d8-past1-requests:1x4", "past does not go with requests"),
        ("fp16-model:t5-b1-h1-lq1-lk4-d8-past1", "past does not go with model"),
        ("fp16-b1-h1-lq1-lk4-d8-andcausal", "and_causal needs a mask"),
        ("fp16-b1-h1-lq1-lk4-d8-doover:overlapping", "grad_out_overlap needs grads"),
        ("fp16-b1-h1-lq1-lk4-d8-offset:0", "offset must be end or a whole number"),
        ("", "unknown dtype"),
    ],
)
def test_a_bad_id_names_its_cause(case_id, message):
    with pytest.raises(CaseError, match=re.escape(message)):
        Case.from_id(case_id)


@pytest.mark.parametrize(
    ("layout", "strides", "offset"),
    [
        ("contiguous", (768, 192, 16, 1), 0),
        ("bshd", (768, 16, 64, 1), 0),
        ("sbhd", (64, 16, 128, 1), 0),
        ("packed_qkv", (2304, 16, 192, 1), 128),
        ("packed_kv", (1536, 16, 128, 1), 64),
        ("cache", (1536, 384, 16, 1), 0),
        ("padded", (1152, 288, 24, 1), 0),
        ("stride2", (1536, 384, 32, 2), 0),
        ("swapped", (768, 192, 1, 12), 0),
        ("misaligned", (768, 192, 16, 1), 1),
        ("odd_rows", (816, 204, 17, 1), 0),
        ("alternate_rows", (1536, 384, 32, 1), 0),
        ("overlapping", (416, 104, 8, 1), 0),
        ("aligned16", (768, 192, 16, 1), 4),
        ("aligned64", (768, 192, 16, 1), 16),
        ("bshd+8", (768, 16, 64, 1), 8),
        ("packed_kv+4", (1536, 16, 128, 1), 68),
        ("16x0x100x1+12", (16, 0, 100, 1), 12),
    ],
)
def test_layouts_have_the_strides_that_their_names_promise(layout, strides, offset):
    inputs = Case.of(batch=2, heads=4, q_len=12, head_dim=16, v_layout=layout).inputs()
    assert inputs.v.stride() == strides
    assert inputs.v.storage_offset() - inputs.q.storage_offset() == offset
    assert (inputs.v.data_ptr() % 16 == 0) == (layout != "misaligned")


def test_stray_strides_survive_contiguous():
    q = Case.of(batch=1, q_len=1, q_layout="stray").inputs().q
    assert q.contiguous().stride() == q.stride() != torch.empty(q.shape).stride()


def test_overlapping_values_belong_to_the_problem():
    case = Case.of(k_layout="overlapping")
    copied = Case(case.problem)
    assert (case.id[-17:], copied.id[-17:]) == ("d16-k:overlapping", "kover:overlapping")
    k = copied.inputs().k
    assert k.is_contiguous()
    assert torch.equal(k[:, :, 1:, :8], k[:, :, :-1, 8:])
    assert k.unique().numel() > k.numel() / 2.1


@pytest.mark.parametrize(
    ("axes", "q", "k", "mask"),
    [
        ({"rank": 2, "batch": 1, "heads": 1, "mask_shape": "k"}, (5, 16), (7, 16), (7,)),
        ({"rank": 3, "batch": 1, "mask_shape": "hqk"}, (3, 5, 16), (3, 7, 16), (3, 5, 7)),
        ({"rank": 5, "batch": 6, "mask_shape": "b11k"}, (3, 2, 3, 5, 16), (3, 2, 3, 7, 16), (3, 2, 1, 1, 7)),
        ({"broadcast": "kv_both"}, (2, 3, 5, 16), (1, 1, 7, 16), (2, 3, 5, 7)),
        ({"broadcast": "q_heads"}, (2, 1, 5, 16), (2, 3, 7, 16), (2, 3, 5, 7)),
        ({"batch": 0}, (0, 3, 5, 16), (0, 3, 7, 16), (0, 3, 5, 7)),
    ],
)
def test_unusual_calls_have_their_shapes(axes, q, k, mask):
    inputs = Case.of(**axes, q_len=5, kv_len=7, mask="holes").inputs()
    assert (inputs.q.shape, inputs.k.shape, inputs.options["attn_mask"].shape) == (q, k, mask)
    assert "enable_gqa" not in inputs.options


def test_packed_tensors_share_a_storage_and_modernbert_ones_do_not():
    def storages(**layouts):
        return {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors(Case.of(**layouts)).values()}

    assert len(storages(q_layout="packed_qkv", k_layout="packed_qkv", v_layout="packed_qkv")) == 1
    assert len(storages(**MODERNBERT)) == 3


@given(cases())
def test_any_case_has_an_id_that_rebuilds_it_and_tensors_that_follow_its_layouts(case):
    assert Case.from_id(case.id) == case == Case.of(**case.axes())
    assert shlex.quote(case.id) == case.id
    found, contiguous, on_meta = tensors(case), tensors(Case(case.problem)), tensors(case, "meta")
    for name, tensor in found.items():
        assert torch.equal(tensor, contiguous[name].expand_as(tensor))
        assert tensor.stride() == on_meta[name].stride() == case.placements()[name].strides
        assert tensor.storage_offset() == on_meta[name].storage_offset() > 0
        assert on_meta[name].device.type == "meta"
    assert_everything_around_is_nan([tensor.detach() for tensor in found.values() if tensor.is_floating_point()])


def assert_everything_around_is_nan(views):
    for view in views:
        view[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in view.stride())] = torch.nan
    for view in views:
        assert torch.empty(0, dtype=view.dtype).set_(view.untyped_storage()).isnan().all()


def test_values_are_standard_normal_independent_and_survive_cutting_down():
    big = tensors(Case.of(q_len=200, head_dim=64))
    q, k = big["q"].flatten(), big["k"].flatten()
    assert abs(q.mean()) < 0.02
    assert abs(q.std() - 1) < 0.02
    assert abs((q * k).mean()) < 0.02
    assert abs((q * q.roll(1)).mean()) < 0.02
    assert torch.equal(Case.of(batch=1, q_len=7, head_dim=8).inputs().q, big["q"][:1, :, :7, :8])


@pytest.mark.parametrize(
    ("axes", "rows"),
    [
        ({"mask": "padding"}, ["1110", "1110", "1110"]),
        ({"mask": "left_padding"}, ["0111", "0111", "0111"]),
        ({"mask": "window", "window": 1}, ["1100", "1110", "0111"]),
        ({"mask": "lower"}, ["1000", "1100", "1110"]),
        ({"mask": "lower_right"}, ["1100", "1110", "1111"]),
        ({"mask": "padded_lower"}, ["0100", "0110", "0111"]),
        ({"mask": "late"}, ["0001", "0001", "0001"]),
        ({"mask": "one_dead_row"}, ["1111", "0000", "1111"]),
    ],
)
def test_mask_patterns(axes, rows):
    mask = tensors(Case.of(q_len=3, kv_len=4, mask_shape="qk", **axes))["mask"]
    assert ["".join(map(str, row)) for row in mask.int().tolist()] == rows


def test_only_dead_rows_hides_whole_rows():
    holes, dead = (tensors(Case.of(kv_len=2, mask=mask))["mask"].any(-1) for mask in ("holes", "dead_rows"))
    assert holes.all()
    assert 0 < dead.sum() < dead.numel()


def test_grid_crosses_lists_and_refuses_an_empty_one():
    assert len(grid(dtype=["fp16", "bf16"], q_len=[1, 2, 3], causal=True)) == 6
    with pytest.raises(CaseError, match="no values given for q_len"):
        grid(q_len=[])
    with pytest.raises(CaseError, match="unknown axis 'length'"):
        grid(length=3)
