"""Each named case can show its fault: a kernel that has the fault fails on it."""

import math

import pytest
import raising_kernels as raising
import torch
import wrong_kernels as wrong

from builders import setup_of
from sdpa_cases import Case, suite
from sdpa_cases.suites.regressions import find_case, names_of, reports
from sdpa_harness import supports
from sdpa_harness.checks.check import Check
from sdpa_harness.checks.huge import samples
from sdpa_harness.checks.pipeline import run_check
from sdpa_harness.results.known_issues import load_known_issues, mark_known
from sdpa_harness.selftest import addressing_faults, arithmetic_faults, state_faults
from sdpa_harness.selftest.tiled import Tiled
from sdpa_harness.targets import Target

TILES = (32, 64, 128, 256)

# Whether these show depends on the size of a tile, so each runs with all of TILES.
WRONG_BY_TILE = {
    addressing_faults.ValueWithKeyRowStride: ["rocm-pytorch-3230", "vllm-27106", "modernbert-rocm"],
    addressing_faults.ReadsPastTheLastValue: ["flash-attention-1745"],
    addressing_faults.HiddenFirstBlockGivesNan: ["pytorch-127055"],
    wrong.BackwardReadsUnusedRows: ["flash-attention-2324"],
    wrong.LastTilePaddedWithZeros: ["pytorch-159247"],
    wrong.LoneLastRowSeesItsWholeTile: ["pytorch-192138"],
    wrong.StaleKeysOfLastTileLeak: ["vllm-53856"],
}

WRONG = {
    arithmetic_faults.BackwardDrawsAgain: ["pytorch-174708"],
    arithmetic_faults.LowLseGivesNan: ["pytorch-196678"],
    arithmetic_faults.SavesOnlyLse: ["cpu-padding-row"],
    addressing_faults.KeyHeadsTiled: ["onnx-7274"],
    addressing_faults.GradOutTakenAsContiguous: ["pytorch-133671"],
    addressing_faults.LastStrideTakenAsOne: ["pytorch-187506"],
    addressing_faults.OutputWithQueryHeadDim: ["pytorch-176767"],
    addressing_faults.PointerRoundedDown: ["pytorch-194818"],
    addressing_faults.BoolAddedAsNumbers: ["diffusers-14342"],
    addressing_faults.CausalDroppedForOneRow: ["suspect-efficient-decode-causal"],
    addressing_faults.CausalFromBottomRight: ["onnxruntime-29020", "suspect-ck-causal-diagonal"],
    addressing_faults.EmptyRowsGiveNan: ["pytorch-103963", "pytorch-159973", "onnx-8068", "export-additive-empty-row"],
    addressing_faults.Fp32MaskReadAsHalf: ["pytorch-191612", "suspect-cudnn-fp32-mask"],
    addressing_faults.PaddingAssumedOnTheRight: ["diffusers-14139", "diffusers-14139-holes"],
    arithmetic_faults.MaximumStartsFinite: ["flashinfer-4267"],
    arithmetic_faults.NanBecomesZero: ["pytorch-141128"],
    arithmetic_faults.ProductOverflowsHalf: ["onnxruntime-28195"],
    arithmetic_faults.ScaleIgnored: ["pytorch-174049"],
    arithmetic_faults.ScaleLosesItsSign: ["pytorch-105202"],
    state_faults.EmptyRowsUnwritten: ["vllm-37442"],
    state_faults.LengthsNotCompared: ["pytorch-193728"],
    state_faults.PlanIgnoresDtype: ["flashinfer-4014"],
    state_faults.PlanIgnoresScale: ["flashinfer-4015"],
    state_faults.PlanIgnoresStrides: ["flashinfer-4270"],
    wrong.BackwardSwapsHeadsAndRows: ["diffusers-14338"],
    wrong.BatchOffsetsMissing: ["flashinfer-3800"],
    wrong.BiasGradientStoredInHalf: ["jax-32242"],
    wrong.CausalInEveryFourthRow: ["pytorch-195910"],
    wrong.DkLaidOutAsInFirstCall: ["pytorch-146377"],
    wrong.DvStoredInChunksOfDk: ["flash-attention-2552"],
    wrong.FiniteFillLeaksKeys: ["suspect-cudnn-bool-fill"],
    wrong.FiniteFillRevivesEmptyRows: ["suspect-cudnn-bool-fill"],
    wrong.KeyOffsetsScaledByQueryHeads: ["jax-39521"],
    wrong.LowestBiasOverflows: ["pytorch-110213", "suspect-efficient-min-row"],
    wrong.LseOfOneHeadInEachGroup: ["cudnn-frontend-1083"],
    wrong.MaskBatchStrideCountsHeads: ["onnxruntime-28963"],
    wrong.MaskColumnInSixteenBits: ["mlx-3360"],
    wrong.MaskCutToTheKeys: ["xformers-1122"],
    wrong.MaskIgnored: ["diffusers-12605"],
    wrong.MaskIndexedByFlatHead: ["pytorch-184180-batch", "pytorch-184180-heads"],
    wrong.MaskKeyStrideTakenAsOne: ["cpu-mask-key-dim-1"],
    wrong.MaskStepsByRowsOverHeads: ["pytorch-112577", "pytorch-114173"],
    wrong.MaskTakenWithCausal: ["pytorch-187801"],
    wrong.MaximumReadsPastTheKeys: ["flex-cpu-reads-past-the-keys"],
    wrong.MaximumRoundedApart: ["aotriton-54"],
    wrong.NanInSavedLse: ["aotriton-183", "aotriton-183-few-keys"],
    wrong.PermutationTakenForTranspose: ["pytorch-195320"],
    wrong.PlanIgnoresAlignment: ["suspect-cudnn-cached-alignment"],
    wrong.RowStrideRoundedDown: ["pytorch-194818-rows"],
    wrong.SavedOutputWithGradOutStrides: ["aotriton-236"],
    wrong.StridesOfBshdAssumed: ["flash-attention-2665"],
    wrong.StuckAtHeadDim512: ["pytorch-189849"],
}

RAISING = {
    "flash-attention-2562": raising.BackwardOnNoQueries,
    "pytorch-134001": raising.BackwardOnOtherStridesThanOutput,
    "pytorch-141219": raising.OnNoRows,
    "pytorch-148476": raising.BackwardOnMaskGradientAlone,
    "pytorch-169849": raising.BackwardOnValueWithGaps,
    "pytorch-179800": raising.OnBaseOff64Bytes,
    "pytorch-179800-stride": raising.OnLastStrideOfOneFeature,
    "pytorch-181177": raising.UnderTorchFunc,
    "pytorch-188246": raising.BackwardOnMaskThatLostItsPadding,
    "pytorch-194818-grad-out": raising.BackwardOnPaddedGradOut,
    "suspect-efficient-batch-stride": raising.BackwardOnUnalignedValueItems,
    "suspect-efficient-head-stride": raising.OnUnalignedKeyHeads,
    "suspect-efficient-mask-key-dim": raising.OnMaskBroadcastOverKeys,
    "suspect-efficient-mask-offset": raising.OnUnalignedMask,
    "suspect-efficient-row-stride": raising.OnUnalignedQueryRows,
    "torch-xpu-ops-5090": raising.OnGqaWithMaskForEachHead,
    "vllm-32353": raising.OnStrayStride,
}

# torch's fused CPU kernel has these faults itself, under these known issues.
IN_TORCH = {
    "cpu-1d-mask": "cpu-1d-mask-raises",
    "cpu-causal-negative-scale": "cpu-causal-nonpositive-scale",
    "cpu-causal-zero-scale": "cpu-causal-nonpositive-scale",
    "cpu-fp64-fp32-mask": "cpu-fp64-with-fp32-mask",
    "cpu-sliding-rows-raise-in-backward": "cpu-sliding-rows-raise-in-backward",
    "fuzzed-causal-bias-loses-nan": "cpu-nan-lost-in-short-rows",
    "fuzzed-causal-bias-zero-scale": "cpu-causal-nonpositive-scale",
    "fuzzed-query-head-stride-1": "cpu-query-strides-tie",
    "fuzzed-query-row-stride-1": "cpu-query-strides-tie",
}


def start_of_last_judged_mask_row(case):
    _, rows = samples(case)
    return max(rows) * case.placements()["mask"].strides[-2]


def needs_dq(case):
    return "q" in case.problem.grads


def has_values_but_no_key_heads(case):
    inputs = case.inputs()
    return inputs.options["enable_gqa"] and inputs.k.shape[1] == 0 < inputs.v.shape[1]


# These cannot run here. All are huge but the last, which ends the process and on which raising is right.
TRIGGERS = {
    "flashinfer-3125": lambda case: case.problem.batch > 65535,
    "pytorch-142228": lambda case: case.problem.heads > 65535,
    "pytorch-146704": lambda case: case.problem.batch > 65535,
    "pytorch-147585": lambda case: needs_dq(case) and start_of_last_judged_mask_row(case) >= 2**31,
    "pytorch-180445": lambda case: needs_dq(case) and case.problem.batch > 65535 and "mask" in case.placements(),
    "pytorch-187227": lambda case: start_of_last_judged_mask_row(case) >= 2**32,
    "tabpfn-1184": lambda case: needs_dq(case) and math.prod(case.placements()["q"].shape) > 2**31,
    "pytorch-191325": has_values_but_no_key_heads,
}

WITHOUT_A_KERNEL = {
    "fuzzed-level-dp": "It was a false alarm, and is there so that a right kernel must pass.",
    "pytorch-193893": "The trigger is not known.",
}


def pairs(table):
    return [(name, kernel) for kernel, names in table.items() for name in names]


def check(name, backend):
    return run_check(setup_of(Check(find_case(name), Target.of(backend))))


def supporting_every_call(kernel):
    return supports(invalid_calls=True, unusual_calls=True)(kernel)


def test_each_report_has_a_faulty_kernel_or_a_reason_for_none():
    with_wrong_kernel = {name for name, _ in pairs(WRONG | WRONG_BY_TILE)}
    assert sorted([*with_wrong_kernel, *RAISING, *IN_TORCH, *TRIGGERS, *WITHOUT_A_KERNEL]) == sorted(reports())


@pytest.mark.parametrize(
    ("name", "kernel", "tile"),
    [(*pair, tile) for pair in pairs(WRONG_BY_TILE) for tile in TILES] + [(*pair, 128) for pair in pairs(WRONG)],
)
def test_a_kernel_with_the_fault_fails_and_one_without_it_does_not(name, kernel, tile):
    assert check(name, supporting_every_call(kernel(key_block=tile))).status == "fail"
    assert check(name, supporting_every_call(Tiled(key_block=tile))).status == "pass"


@pytest.mark.parametrize("name", RAISING)
def test_a_kernel_that_raises_on_the_trigger_is_reported(name):
    kernel = supporting_every_call(RAISING[name]())
    result = check(name, kernel)
    assert result.status == "error"
    assert raising.TRIGGERED in result.findings[0].message
    assert check("fp16-b2-h2-lq5-lk9-d16-mask:holes-mtype:additive-grad:qkv", kernel).status == "pass"


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="other releases have other faults")
@pytest.mark.parametrize("name", IN_TORCH)
def test_torch_fails_by_the_known_issue(name):
    vectors = ("AVX512",) if name == "cpu-sliding-rows-raise-in-backward" else ("AVX2", "AVX512")
    if torch.backends.cpu.get_cpu_capability() not in vectors:
        pytest.skip(f"the fault was seen only with {' and '.join(vectors)}")
    result = check(name, "default")
    mark_known(result, load_known_issues())
    assert result.known == IN_TORCH[name]


@pytest.mark.parametrize("name", TRIGGERS)
def test_a_case_that_cannot_run_here_holds_its_trigger(name):
    assert TRIGGERS[name](find_case(name))


def test_a_replaced_case_stays_in_the_suite_and_keeps_its_name():
    listed = {case.id for case in suite("regressions")}
    replaced = [(name, case_id) for name, report in reports().items() for case_id in report.also]
    assert ("rocm-pytorch-3230", "bf16-b1-h16-lq62-lk62-d128-v:bshd") in replaced
    for name, case_id in replaced:
        assert Case.from_id(case_id).id == case_id in listed
        assert name in names_of(case_id)
        assert find_case(name).id != case_id
