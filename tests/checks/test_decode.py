import math
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from builders import check_here, kinds, setup_of
from folders import ROOT
from sdpa_cases import Case, CaseError, suite
from sdpa_cases.case import changed
from sdpa_cases.packed import Packing
from sdpa_harness import packed, supports
from sdpa_harness.backends.packed import PackedBuffers
from sdpa_harness.checks import replay
from sdpa_harness.checks.check import Check
from sdpa_harness.diagnose.diagnosis import diagnose
from sdpa_harness.diagnose.explain import explanation
from sdpa_harness.diagnose.shrink import Experiments
from sdpa_harness.libraries.pytorch.packed_attention import gather, gather_each
from sdpa_harness.runner.request import Request
from sdpa_harness.runner.session import Session
from sdpa_harness.selftest.paged import Paged
from sdpa_harness.selftest.planted import backend_name, planted
from sdpa_harness.targets import Target

EXAMPLES = ROOT / "examples"
STEP = {"requests": "7x20.1x20.0x0", "causal": True, "heads": 4, "kv_heads": 2, "pad_tokens": 2}
PAGED = STEP | {"block": 16, "shuffled": True}
UNEVEN = PAGED | {"requests": "7x20.1x20.0x0+1x21.7x27.0x0"}
UNIFORM = PAGED | {"requests": "2x20.2x9+2x22.0x0"}


def metadata(**axes):
    problem = Case.of(**axes).problem
    return Packing(problem).step(problem).metadata


def test_flattening_gives_a_row_to_each_token_and_none_of_the_keys_to_padding():
    whole, flat = metadata(**PAGED), metadata(**PAGED, flattened=True)
    assert (whole["query_start"], whole["kv_lens"]) == ([0, 7, 8, 8], [20, 20, 0])
    assert flat["kv_lens"] == [14, 15, 16, 17, 18, 19, 20, 20, 0, 0]
    assert flat["block_table"] == [whole["block_table"][row] for row in [0] * 7 + [1, 2, 2]]


def test_a_prefix_shares_its_whole_blocks_and_rows_are_padded_with_an_unused_one():
    first, second, short = metadata(requests="1x40.1x33.1x10", block=16, prefix=35)["block_table"]
    assert first[:2] == second[:2]
    assert len({*first[:3], second[2], short[0]} - {0}) == 5
    assert (first[3:], short[1:]) == ([0], [0, 0, 0])


def test_every_unused_slot_and_padding_token_holds_nan():
    case = Case.of(**PAGED, unused="nan")
    buffers = PackedBuffers(case.problem, torch.device("cpu"))
    buffers.load(case.problem, case.inputs().views)
    used = {name: int(tensor.isfinite().all(-1).all(-1).sum()) for name, tensor in buffers.tensors.items()}
    assert used == {"q": 8, "k": 40, "v": 40, "out": 0}


@pytest.mark.parametrize("flattened", [False, True])
@pytest.mark.parametrize("axes", [STEP, PAGED | {"prefix": 16, "fused": True, "unused": "nan"}, UNIFORM, UNEVEN])
@pytest.mark.parametrize("backend", ["gather-math", "gather-cpu"])
def test_both_forms_are_right(backend, axes, flattened):
    result = check_here(backend, **axes, flattened=flattened)
    assert (result.status, result.kernel) == ("pass", backend.removeprefix("gather-"))
    assert result.replay == ("eager" if "+" in axes["requests"] else None)


def test_kernels_that_read_their_lengths_on_the_host():
    assert check_here(packed()(lambda *call: gather_each(*call)), **PAGED).status == "pass"
    assert check_here("nested", **PAGED, flattened=True).status == "pass"
    assert "top-left" in check_here("nested", **PAGED).reason
    assert check_here("nested", **UNIFORM).reason == "declares no support for this replay"


@pytest.mark.parametrize(
    ("claim", "statuses"),
    [("any", ["pass", "left_over"]), ("uniform", ["pass", "unsupported"]), ("nothing", ["unsupported"] * 2)],
)
def test_a_claim_of_replay_is_checked(claim, statuses):
    kernel = packed(replay=claim)(planted("paged/split-assumed-uniform"))
    results = [check_here(kernel, **axes) for axes in (PAGED | {"requests": "2x20.2x9+2x22.2x11"}, UNEVEN)]
    assert [result.findings[0].kind if result.findings else result.status for result in results] == statuses


@pytest.mark.parametrize(
    ("fault", "axes", "kind"),
    [
        ("block-table-ignored", PAGED, "mismatch"),
        ("stale-lengths", UNEVEN, "left_over"),
        ("buffer-reallocated", UNIFORM, "buffer_moved"),
        ("unused-slots-times-zero", PAGED | {"unused": "nan"}, "unused_nan"),
    ],
)
def test_a_fault_is_named(fault, axes, kind):
    assert kind in {found for found, _ in kinds(check_here(planted(f"paged/{fault}"), **axes))}


def test_a_kernel_may_declare_that_it_tolerates_only_finite_garbage():
    kernel = packed(nan_in_unused=False)(planted("paged/unused-slots-times-zero"))
    assert [check_here(kernel, **PAGED, unused=fill).status for fill in ("junk", "nan")] == ["pass", "unsupported"]


def test_a_write_to_the_block_table_and_padding_that_reaches_a_real_row_are_caught():
    def sorts(query, key, value, out, batch):
        gather(query, key, value, out, batch)
        batch.block_table.copy_(batch.block_table.sort().values)

    def leaks(query, key, value, out, batch):
        gather(query + query[-1] / 64, key, value, out, batch)

    assert kinds(check_here(packed()(sorts), **PAGED)) == {("input_changed", "block_table")}
    assert ("mismatch", "out") in kinds(check_here(packed()(leaks), **PAGED))


def test_a_dense_backend_is_replayed_on_changed_values():
    @supports(replay=True)
    def remembers(query, key, value, *, first=[]):  # noqa: B006
        first.append(value.clone())
        return torch.nn.functional.scaled_dot_product_attention(query, key, first[0])

    assert check_here("cpu", replays=3, mask="holes", grads="qkv").status == "pass"
    assert check_here(remembers, replays=3).findings[0].message.startswith("step 2 of 3")
    assert check_here("sample_kernels:correct", replays=3).status == "unsupported"


def test_where_there_are_graphs_one_is_captured_and_the_result_says_so(monkeypatch):
    captures = []
    monkeypatch.setattr(replay, "has_graphs", lambda device: True)
    monkeypatch.setattr(replay, "capture_graph", lambda launch, device: captures.append(launch) or launch)
    assert (check_here("gather-math", **UNEVEN).replay, len(captures)) == ("graph", 1)


@pytest.mark.gpu
def test_a_graph_replays_any_split_and_refutes_a_false_claim():
    def synchronizes(query, key, value, out, batch):
        gather_each(query, key, value, out, batch)

    result = check_here("gather-math", device="cuda", **UNEVEN)
    assert (result.status, result.replay) == ("pass", "graph")
    assert check_here("default", device="cuda", dtype="fp16", replays=3, grads="qkv").status == "pass"
    assert kinds(check_here(packed(replay="any")(synchronizes), device="cuda", **UNEVEN)) == {("not_capturable", None)}


def test_dense_and_packed_kernels_decline_each_others_cases():
    assert "marked with @sdpa_harness.packed" in check_here("sample_kernels:correct", **UNEVEN).reason
    assert check_here(packed()(Paged())).reason == "takes only packed requests, as in the suite decode"


def test_the_example_kernel_passes_the_example_suite(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    results = [check_here("paged_attention:attention", **case.axes()) for case in suite(EXAMPLES / "decode.toml")]
    assert [result.status for result in results if result.status != "unsupported"] == ["pass"] * 2


@pytest.mark.parametrize("needs_causal", [{"left": 4}, {"block": 16, "flattened": True}])
def test_requests_that_must_be_causal_can_be_explained(needs_causal):
    case = Case.of(requests="7x20.1x20", causal=True, **needs_causal)
    kernel = planted("paged/flattening-off-by-one" if "left" in needs_causal else "paged/window-one-short")
    assert explanation(setup_of(Check(case, Target.of(kernel)))) is None


def test_a_failure_on_replay_is_diagnosed_as_needing_several_steps(monkeypatch, tmp_path):
    monkeypatch.setattr("sdpa_harness.diagnose.diagnosis.write_reproduction", lambda *_: None)  # It has its own tests.
    fails = Experiments.fails

    def fails_if_tiny(self, case):  # The search through sizes takes seconds, and has its own tests too.
        return bool(case) and math.prod(case.problem.score_shape) * case.problem.head_dim <= 4 and fails(self, case)

    monkeypatch.setattr(Experiments, "fails", fails_if_tiny)
    check = Check(Case.of(requests="1x1+1x2", heads=1, head_dim=1), Target(backend_name("paged/stale-lengths")))
    with closing(Session(Request(backends=["math"], guards=["none"], baseline="none", device="cpu"))) as session:
        diagnosis = diagnose(session, session.workers()[0], check, tmp_path)
    assert "several steps" in diagnosis.trigger.needs
    assert diagnosis.other_backends["gather-math"] == "right"


def test_sizes_follow_the_requests_and_requests_follow_the_sizes():
    case = Case.of(**UNEVEN)
    assert (case.problem.score_shape, changed(case, kv_len=5).problem.requests) == (
        (3, 4, 7, 27),
        "3x3.1x3.0x0+1x4.5x5.0x0",
    )
    assert all(Case.from_id(each.id) == each for each in suite("decode"))
    with pytest.raises(CaseError, match="these requests have the kv_len 27, not 28"):
        Case.from_id(case.id.replace("lk27", "lk28"))


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"requests": "7,20"}, "such as 7x20"),
        ({"requests": "1x2+1x3.1x3"}, "the same number of requests"),
        ({"requests": "0x5"}, "each step needs a query"),
        ({"requests": "7x3", "causal": True}, "no more queries than keys"),
        ({"requests": "1x3", "flattened": True}, "flattened needs causal"),
        ({"requests": "1x3", "k_layout": "bshd"}, "laid out by the axes block"),
        ({"requests": "2000x200000", "causal": True, "flattened": True}, "may hold 134,217,728"),
        ({"block": 16}, "block needs requests"),
        ({"replays": 2, "dropout": 0.5}, "replays need a plain SDPA call"),
    ],
)
def test_requests_that_make_no_case_name_the_cause(axes, message):
    with pytest.raises(CaseError, match=message):
        Case.of(**axes)


def test_a_kernel_without_state_does_not_get_the_finding_left_over():
    def reads_up_to_max_keys(query, key, value, out, batch):
        gather(query, key, value, out, replace(batch, kv_lens=torch.full_like(batch.kv_lens, batch.max_keys)))

    assert kinds(check_here(packed(replay="any")(reads_up_to_max_keys), requests="1x9+1x3", block=4)) == {
        ("mismatch", "out")
    }


def test_each_step_of_a_replay_has_its_own_shape():
    case = Case.from_id("fp32-b3-h4-hkv2-lq8-lk50-d32-causal-requests:1x9.0x0.0x0+2x50.5x5.1x17+0x0.0x0.8x25-pad2")
    assert check_here("gather-math", **case.axes()).status == "pass"
