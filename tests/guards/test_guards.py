import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import sample_kernels
from builders import check_here, judge, make_result, make_run, setup_of
from sdpa_cases import Case, grid, suite
from sdpa_cases.suites.families import MODERNBERT
from sdpa_harness import guards, supports
from sdpa_harness.checks.check import Check
from sdpa_harness.checks.cost import measure_cost
from sdpa_harness.guard_specs import BUILT_IN_SPECS, case_after_guard, specs_of
from sdpa_harness.guards import (
    BUILT_IN,
    align_mask,
    align_qkv,
    compose,
    contiguous_qkv,
    expand_mask,
    keep_saved_strides,
)
from sdpa_harness.report.guards import guards_section
from sdpa_harness.results.guard_verdicts import guard_verdicts
from sdpa_harness.results.known_issues import load_known_issues, mark_known
from sdpa_harness.results.records import Cost
from sdpa_harness.runner.handler import alters_arguments, guarded_cases
from sdpa_harness.runner.request import Request
from sdpa_harness.targets import Target

CPU = torch.device("cpu")
SLIDING_KEYS = {"dtype": "bf16", "q_len": 40, "k_layout": "overlapping", "grads": "qkv"}
DEAD_ROWS = {"mask": "dead_rows", "mask_type": "additive", "grads": "qkv"}


@pytest.mark.parametrize(
    ("kernel", "guard", "axes"),
    [
        (sample_kernels.v_with_k_row_stride, "contiguous-qkv", {**MODERNBERT, "grads": "qkv"}),
        (sample_kernels.masks_only_the_first_row, "expand-mask", {"mask": "padding", "mask_shape": "b11k"}),
    ],
)
def test_a_guard_fixes_the_fault_that_it_is_for(kernel, guard, axes):
    assert check_here(kernel, **axes).status == "fail"
    assert check_here(kernel, guard, **axes).status == "pass"


@pytest.mark.parametrize("shape", [(1, 7), (3, 1, 7), (2, 1, 1, 7)])
def test_expand_mask_makes_a_view_for_positional_and_keyword_calls(shape):
    q, mask = torch.zeros(2, 3, 5, 4), torch.zeros(shape)
    guarded = expand_mask(lambda q, k, v, attn_mask=None, **options: attn_mask)
    for seen in (guarded(q, q, q, mask), guarded(query=q, key=q, value=q, attn_mask=mask, enable_gqa=False)):
        assert (seen.shape, seen.stride(-2), seen.data_ptr()) == ((*shape[:-2], 5, 7), 0, mask.data_ptr())
    assert guarded(q, q, q) is None


@pytest.mark.parametrize(
    ("guard", "axes", "altered"),
    [
        (contiguous_qkv, {}, False),
        (contiguous_qkv, {"k_layout": "bshd"}, True),
        (contiguous_qkv, {"k_layout": "bshd", "heads": 1}, False),
        (contiguous_qkv, {"k_layout": "misaligned"}, False),
        (align_qkv, {"k_layout": "misaligned"}, True),
        (align_qkv, {"k_layout": "contiguous+4"}, False),
        (align_qkv, {"k_layout": "contiguous+4", "dtype": "fp16"}, True),
        (align_qkv, {"v_layout": "odd_rows"}, True),
        (align_qkv, {"q_layout": "bshd", "k_layout": "swapped", "v_layout": "packed_qkv"}, False),
        (align_qkv, {"head_dim": 5}, False),
        (expand_mask, {"mask": "holes"}, False),
        (expand_mask, {"mask": "holes", "mask_shape": "1k"}, True),
        (expand_mask, {"mask": "holes", "mask_shape": "1k", "q_len": 1}, False),
        (expand_mask, {"mask": "holes", "mask_shape": "1k", "mask_layout": "expanded"}, False),
    ],
)
def test_a_guard_is_planned_only_where_it_alters_the_call(guard, axes, altered):
    assert alters_arguments(guard, Case.of(**axes)) is altered


@pytest.mark.parametrize(
    ("pairs", "word"),
    [
        ([("fail", "pass"), ("pass", "pass"), ("fail", "fail")], "needed"),
        ([("crash", "pass")], "needed"),
        ([("fail", "fail"), ("pass", "pass")], "ineffective"),
        ([("pass", "fail")], "harmful"),
        ([("pass", "unsupported")], "harmful"),
        ([("unsupported", "fail")], "harmful"),
        ([("fail", "pass"), ("pass", "error")], "mixed"),
        ([("pass", "pass"), ("unsupported", "pass")], "needed"),
        ([("pass", "pass"), ("unsupported", "unsupported")], "not needed"),
        ([("unsupported", "unsupported"), ("out_of_memory", "out_of_memory")], "untested"),
    ],
)
def test_verdicts(pairs, word):
    results = [
        make_result(status, case=Case.of(seed=number).id, guard=guard)
        for number, statuses in enumerate(pairs)
        for status, guard in zip(statuses, (None, "g"), strict=True)
    ]
    assert [verdict.word for verdict in guard_verdicts(make_run(*results))] == [word]


@pytest.mark.parametrize(
    ("guard", "issue", "axes"),
    [
        ("rescue-rows", "cpu-padding-row-gradients", {**DEAD_ROWS, "mask_fill": "min"}),
        ("rescue-rows", "cpu-padding-row-gradients", {**DEAD_ROWS, "mask_fill": "-1e9"}),
        ("cast-mask", "cpu-fp64-with-fp32-mask", {"dtype": "fp64", "mask": "holes", "mask_type": "fp32"}),
        ("fold-scale", "cpu-causal-nonpositive-scale", {"causal": True, "scale": -0.5}),
        ("align-mask", "cpu-1d-mask-raises", {"mask": "holes", "mask_shape": "k"}),
        ("contiguous-qkv", "cpu-query-strides-tie", {"q_len": 5, "kv_len": 20, "q_layout": "60x20x1x1"}),
        ("contiguous-qkv", "cpu-sliding-rows-raise-in-backward", SLIDING_KEYS),
        ("avoid-cpu", "cpu-nan-lost-in-short-rows", {"q_len": 3}),
        ("reject-invalid", "cpu-accepts-unequal-kv-lengths", {"invalid": "short_v"}),
        ("reject-invalid", "cpu-accepts-mask-with-causal", {"invalid": "causal_mask", "mask": "holes"}),
        ("reject-invalid", None, {"invalid": "no_kv_heads"}),  # without the guard, it would end this process
        ("cast-mask+fold-scale", None, {"dtype": "fp64", "mask": "holes", "mask_type": "fp32", "scale": -2}),
    ],
)
def test_each_live_cpu_fault_has_a_guard_that_fixes_it(guard, issue, axes):
    case = Case.of(**axes)
    assert guarded_cases([guard], [case], CPU) == {guard: {case.id}}
    assert check_here("default", guard, **axes).status == "pass"
    if issue and (bare := check_here("default", **axes)).findings:  # a later torch may have fixed it
        mark_known(bare, load_known_issues())
        assert bare.known == issue


@pytest.mark.parametrize("name", ["align-mask", "repeat-kv", "cast-mask", "rescue-rows", "fold-scale"])
def test_the_plan_knows_where_a_guard_changes_the_call(name):
    def contents(*tensors, **options):
        given = [*tensors, *options.values()]
        seen.append([(each.dtype, each.tolist()) if torch.is_tensor(each) else each for each in given])
        seen[-1] += [id(options.get("attn_mask"))] if name == "align-mask" else []
        return torch.zeros(())

    masks = grid(mask=["padding", "dead_rows"], mask_type=["bool", "additive", "fp32"], dtype="fp16", q_len=3)
    cases = [*masks, Case.of(**DEAD_ROWS, mask_fill="-1e4"), *grid(q_len=3, kv_heads=[1, 3], scale=[None, 1, 0.5])]
    planned = guarded_cases([name], cases, CPU)[name]
    for case in cases:
        inputs, seen = case.inputs(), []
        for attention in (contents, BUILT_IN[name](contents)):
            attention(inputs.q, inputs.k, inputs.v, **inputs.options)
        assert (seen[0] != seen[1]) == (case.id in planned), case


def test_an_aligned_mask_is_whole_and_its_rows_start_on_16_elements():
    q, k, mask = torch.zeros(2, 4, 5, 8), torch.zeros(2, 2, 19, 8), torch.randn(19)
    seen = align_mask(lambda q, k, v, attn_mask, enable_gqa: attn_mask)(q, k, k, mask, enable_gqa=True)
    assert (seen.shape, seen.stride()) == ((2, 4, 5, 19), (640, 160, 32, 1))
    assert (seen == mask).all()


@pytest.mark.parametrize("fill", ["min", "-1e9"])
def test_a_cast_mask_keeps_padding_rows_apart_from_empty_ones(fill):
    axes = {**DEAD_ROWS, "dtype": "fp16", "mask_type": "fp32", "mask_fill": fill, "grads": "qkvm"}
    assert check_here("math", "cast-mask", **axes).status == "pass"


def test_rescued_rows_are_zeros_whatever_the_kernel_declares():
    kernel = supports(empty_rows="mean")(lambda *tensors, **options: sample_kernels.correct(*tensors, **options))
    assert check_here(kernel, "rescue-rows", mask="dead_rows").status == "pass"


def test_avoiding_a_kernel_moves_the_call_and_restores_the_switches():
    assert [check_here("default", guard).kernel for guard in (None, "avoid-cpu", "avoid-flash")] == [
        "cpu",
        "math",
        "cpu",
    ]
    assert torch.backends.cuda.flash_sdp_enabled()


def test_composed_guards_see_the_call_in_order():
    def tagging(tag):
        return lambda attention: lambda tags: attention([*tags, tag])

    assert compose(tagging("first"), tagging("second"))(list)([]) == ["first", "second"]


def test_each_row_of_the_table_is_an_exported_guard_with_a_description():
    for name in BUILT_IN_SPECS:
        guard = getattr(guards, name.replace("-", "_"))
        assert (guard is BUILT_IN[name], guard.__name__ in guards.__all__, bool(guard.__doc__)) == (True, True, True)


def test_a_users_guard_runs_on_every_valid_case_and_is_not_known_to_change_it():
    valid, invalid = Case.of(scale=-1), Case.of(invalid="short_v")
    assert [spec.is_users_code for spec in specs_of("cast-mask+mine:guard")] == [False, True]
    assert guarded_cases(["mine:guard"], [valid, invalid], CPU) == {"mine:guard": {valid.id}}
    assert case_after_guard(valid, "mine:guard") == valid


def test_the_kernel_gets_the_case_as_each_guard_has_changed_it():
    case = Case.of(scale=-1, k_layout="bshd", v_layout="misaligned")
    assert case_after_guard(case, "fold-scale+contiguous-qkv") == Case.of(scale=1.0, v_layout="misaligned")
    assert case_after_guard(case, "align-qkv+cast-mask") == Case.of(scale=-1, k_layout="bshd")


@pytest.mark.parametrize("timed", [False, True])
def test_the_cost_in_memory_is_that_of_the_copies(timed):
    check = Check(Case.of(q_len=64, k_layout="bshd"), Target("cpu"), Target("contiguous-qkv"))
    cost = measure_cost(setup_of(check), timed=timed)
    assert (cost.calls, cost.added_bytes) == (1, 2 * 3 * 64 * 16 * 4)
    assert (cost.seconds > 0, cost.added_range is not None) == (timed, timed)


def test_only_captures_and_models_are_timed():
    assert Request(suite="models").is_from_a_program(suite("models")[0])
    assert Request(suite="calls.jsonl").is_from_a_program(Case.of())
    assert not Request(suite="pr").is_from_a_program(Case.of())


def table_row(**figures):
    cost = Cost(calls=1, added_seconds=0, added_bytes=2**20, **figures)
    section = guards_section(judge(make_run(make_result(), make_result(guard="repeat-kv", cost=cost))))
    return dict(zip(section.columns, section.rows[0], strict=True))


@pytest.mark.parametrize(
    ("added_range", "shown"),
    [
        ((-0.03, 0.04), "-3% to +4%"),
        ((1.1, 1.9), "+110% to +190%"),
        ((-0.6, -0.35), "-60% to -35%"),
        ((-0.45, 0.74), "-"),
        ((-0.69, 4.87), "-"),
        ((0.01, 4.87), "-"),
        ((-1.5, -1.4), "-"),
    ],
)
def test_added_time_is_shown_only_where_the_interval_says_something(added_range, shown):
    assert table_row(seconds=1, added_range=added_range)["added time"] == shown


def test_a_run_without_timings_has_no_column_for_them():
    row = table_row(seconds=0)
    assert ("added time" in row, row["added memory"]) == (False, "+1.00 MB")


class _TellsWhatItSaved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, seen, *tensors):
        ctx.seen = seen
        ctx.save_for_backward(*tensors)
        return tensors[0].clone()

    @staticmethod
    def backward(ctx, grad_out):
        ctx.seen += ctx.saved_tensors
        return None, grad_out, None, None


@pytest.mark.parametrize("compiled", [False, True])
def test_saved_tensors_still_go_through_the_callers_hook_and_get_their_strides_back(compiled):
    far_apart = "240000x80000x4000x1"
    inputs = Case.of(
        grads="q", q_layout="bshd", k_repeats="h", k_layout="expanded", v_layout=far_apart, v_dim=20
    ).inputs()
    tensors, packed, seen = (inputs.q, inputs.k, inputs.v), [], []

    def pack(tensor):
        packed.append(tensor.shape)
        return tensor.contiguous()

    guarded = keep_saved_strides(lambda *given: _TellsWhatItSaved.apply(seen, *given))
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        out = (torch.compile(guarded, backend="aot_eager") if compiled else guarded)(*tensors)
    out.sum().backward()
    assert packed == [each.shape for each in tensors]
    assert [each.stride() for each in seen] == [inputs.q.stride(), inputs.k.stride(), (1224, 408, 24, 1)]
    assert all(map(torch.equal, seen, tensors))


def test_keeping_saved_strides_keeps_no_offloaded_tensor_alive():
    q = torch.randn(1, 2, 8, 8, requires_grad=True) * 2
    storage = StorageWeakRef(q.untyped_storage())
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
        out = keep_saved_strides(F.scaled_dot_product_attention)(q, q, q)
    del q
    assert storage.expired()
    assert out.grad_fn


@pytest.mark.parametrize("autograd", ["plain", "save_on_cpu", "func", "checkpoint"])
def test_keeping_saved_strides_leaves_the_gradients_right(autograd):
    def checkpointed(*tensors, **options):
        return checkpoint(keep_saved_strides(F.scaled_dot_product_attention), *tensors, use_reentrant=False, **options)

    axes = {"grads": "qkv", "q_layout": "bshd", "mask": "holes", "kv_len": 40}
    if autograd == "checkpoint":
        assert check_here(checkpointed, **axes).status == "pass"
    else:
        assert check_here("default", "keep-saved-strides", autograd=autograd, **axes).status == "pass"


def test_keeping_saved_strides_still_notices_a_write_in_place():
    q = torch.randn(1, 2, 8, 8, requires_grad=True) * 2
    out = keep_saved_strides(F.scaled_dot_product_attention)(q, q, q)
    q.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_align_qkv_looks_at_the_address_and_not_only_at_the_offset():
    shifted = torch.from_dlpack(torch.randn(257)[1:].view(1, 2, 8, 16))
    assert shifted.storage_offset() == 0
    assert align_qkv(lambda *tensors: [each.data_ptr() % 16 for each in tensors])(shifted, shifted, shifted) == [0] * 3


@pytest.mark.parametrize("guard", [align_qkv, keep_saved_strides])
def test_nested_tensors_pass_as_they_are(guard):
    rows = [torch.randn(length, 2, 8) for length in (3, 5)]
    q = torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=True).transpose(1, 2)
    assert guard(lambda query, key, value: query)(q, q, q) is q


def test_keeping_saved_strides_does_nothing_where_hooks_are_forbidden():
    q = torch.randn(1, 2, 8, 8, requires_grad=True)
    with torch.autograd.graph.disable_saved_tensors_hooks("no hooks"):
        assert keep_saved_strides(F.scaled_dot_product_attention)(q, q, q).requires_grad
