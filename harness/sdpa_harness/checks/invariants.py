"""The invariants: properties of a correct kernel that comparing one call with the reference cannot show.

Each is a function from a `FirstCall` to findings (the faults found). It returns early where it does not apply, and
most then call the kernel again. `INVARIANTS` lists them in the order in which they run. The `Oracle` holds the float64
reference and the budget (the error that rounding can explain). An ordinary row is one that is not fully masked.
"""

import contextlib
import functools
import math
import zlib
from dataclasses import replace

import torch
from torch import Tensor

from sdpa_cases.tensors import without_expanded_dims
from sdpa_harness.backends import Declined
from sdpa_harness.checks.calls import MalformedOutput, ignoring_exceptions, in_inference
from sdpa_harness.checks.first_call import FirstCall
from sdpa_harness.checks.state import STATE_INVARIANTS, tests_state
from sdpa_harness.devices import read_scalars
from sdpa_harness.oracle.bits import InputWatch, differs, index_of_largest, same, which_are_same
from sdpa_harness.oracle.budget import Expectation, Expected
from sdpa_harness.oracle.compare import as_plain_tensor, compare, in_context
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.oracle.reference import Operands
from sdpa_harness.results.records import LESS_SEVERE, UNREPEATABLE, Finding

WEIGHTS_SUM = "the attention weights of a row do not sum to 1. With V = 1"
DV_SUM = "the gradient of V does not sum over the keys to the sum of grad_out. After summing"
_RETRIES = 4
_ALLOWED_LEAK = 1e-20  # A fast exp may give a hidden key the smallest normal number as its weight, instead of 0.


def repeatable(call: FirstCall) -> list[Finding]:
    """A second call gives the same output. Gradients may differ, since kernels sum them with atomics."""
    for name, second in call.changed_outputs.items():
        stale = second.isnan() & ~call.outputs[name].isnan()
        if stale.any():
            index = index_of_largest(stale)
            message = f"{name}{list(index)} comes from uninitialised memory: it is NaN when that memory holds NaN"
            return [Finding("stale_memory", message, tensor=name, index=index)]
    if "out" not in call.changed_outputs:
        return []
    if _may_vary(call):
        found = (
            [] if call.verdict.findings else call.oracle.judge(call.changed_outputs, call.caller.conventions).findings
        )
        return [in_context(each, "in a second call", "not_repeatable") for each in found]
    # A kernel may take another path in deterministic mode, so only calls made exactly like the first one count.
    first = call.outputs["out"]
    for _ in range(_RETRIES):
        second = call.caller.call_again(backward=False)["out"]  # A dispatch mode changes how MATH rounds.
        differing = differs(second, first)
        if differing.any():
            index = index_of_largest(differing)
            message = f"the same call gave out{list(index)} = {float(first[index])!r}, then {float(second[index])!r}"
            return [Finding("not_repeatable", message, tensor="out", index=index)]
    return []


def _may_vary(call: FirstCall) -> bool:
    """A user's kernel that declares `deterministic=False` may sum its output with atomics too."""
    backend = call.caller.setup.backend
    return not (backend.name or backend.support.deterministic)


def fair_dropout(call: FirstCall) -> list[Finding]:
    """The kept weights are random, rescaled, new in each call, and the same in the backward."""
    if not call.problem.dropout:
        return []
    findings = list(call.dropout.findings)
    if call.dropout.has_many_weights:
        with call.caller.changing("q") as (q,):
            q.zero_()
            if same(call.caller.forward(), call.caller.forward(reseed=False)):
                findings.append(Finding("dropout_frozen", "two calls in a row dropped the same weights"))
    for finding in call.verdict.findings:
        if finding.kind == "mismatch" and call.out_is_right:
            context = "the gradients do not follow the weights that the forward kept"
            finding = in_context(finding, context, "dropout_backward")
        findings.append(finding)
    return findings


def no_shared_state(call: FirstCall) -> list[Finding]:
    """The gradients are still right when another forward comes before the backward."""
    if call.verdict.findings or not call.changed_outputs:
        return []
    later = {**call.outputs, **call.changed_outputs, "out": call.outputs["out"]}
    found = call.oracle.judge_once(later, call.caller.conventions).findings
    return [in_context(each, "with another forward before the backward", "shared_state") for each in found]


def no_races(call: FirstCall) -> list[Finding]:
    """With `--repeat`, many further calls give the same output, and gradients that are all right."""
    calls = call.caller.setup.repeat
    if not calls or call.verdict.findings:
        return []
    least, greatest = call.caller.range_of_outputs(calls)
    for name in least:
        # One NaN among the calls makes both ends of the range NaN.
        differing = differs(least[name], greatest[name]) | (least[name].isnan() > call.outputs[name].isnan())
        if name not in call.problem.gradients and not _may_vary(call) and differing.any():
            at = index_of_largest(differing)
            span = f"from {float(least[name][at])!r} to {float(greatest[name][at])!r}"
            return [Finding("not_repeatable", f"in {calls:,} more calls, {name}{list(at)} ranged {span}", name, at)]
    for end in (least, greatest):  # Atomics may reorder a gradient's sums, so its bits may differ.
        if found := call.oracle.judge(end, call.caller.conventions, aggregates=False).findings:
            return [in_context(each, f"in one of {calls:,} more calls", "not_repeatable") for each in found]
    return []


def dv_sum(call: FirstCall) -> list[Finding]:
    """dV sums over the keys to the sum of grad_out."""
    if "dv" not in call.outputs or any(each.kind == "lost_normalizer" for each in call.verdict.findings):
        return []

    def compare_sum() -> list[Finding]:
        expected = call.verdict.expectation.tensors["dv_sum"]
        total = call.outputs["dv"].to(expected.value.device).sum(-2, keepdim=True, dtype=torch.float64)
        finding = compare("dv", total, expected).finding
        # An overflow is left to the comparison of dV itself.
        return [in_context(finding, DV_SUM, "dv_sum")] if finding and total.isfinite().all() else []

    return call.oracle.memo.get(("dv_sum", call.verdict), [], compare_sum)  # Equal outputs share one Verdict.


def weights_sum(call: FirstCall) -> list[Finding]:
    """With V = 1, the output is 1."""
    if call.problem.dropout:
        return []
    if not call.out_is_right and any(each.kind == "nonfinite" for each in call.verdict.findings):
        return []  # This test would only repeat the finding.
    with call.caller.changing("v") as (v,):
        v.fill_(1)
        out = call.caller.forward()
    key, expected = ("weights_sum", call.verdict.expectation), call.verdict.expectation.tensors["weights_sum"]
    finding = call.oracle.memo.get(key, [out], lambda: compare("out", out, expected).finding)
    return [in_context(finding, WEIGHTS_SUM, "weights_sum")] if finding else []


def hidden_keys(call: FirstCall) -> list[Finding]:
    """Garbage in the keys and values that the middle row cannot see changes no row that sees none of them.

    The garbage is finite, since 0 times NaN reaches the output even on MATH. The rows are judged by the budget and not
    bit for bit, since a kernel may decide when to rescale for many rows at once.
    """
    problem, caller, expectation = call.problem, call.caller, call.verdict.expectation
    may_hide_keys = problem.causal or problem.mask != "none" or problem.features
    if not may_hide_keys or problem.k_overlap or problem.v_overlap or not call.out_is_right:
        return []
    stored = [without_expanded_dims(caller.inputs.views[name]).shape for name in "kv"]
    shared = tuple(dim for dim in range(3) if any(shape[dim] == 1 for shape in stored))
    found = _hidden_from_the_middle_row(call.oracle.operands, expectation, caller.conventions, shared)
    if not found:
        return []
    hidden, expected = found
    with caller.changing("kv") as (k, v):
        in_k, in_v = (hidden[tuple(map(slice, each.shape[:3]))].to(each.device) for each in (k, v))
        if caller.conventions.precision:  # The kernel may scale a whole tensor by its largest element.
            k.mul_(torch.where(in_k, -1, 1))
            v.mul_(torch.where(in_v, -1, 1))
        else:
            k.mul_(torch.where(in_k, -16, 1)).nan_to_num_()
            v.masked_fill_(in_v, 2.0**14 if v.dtype == torch.float16 else 2.0**40)
        out = caller.forward()
    finding = call.oracle.memo.get((expectation, shared), [out], lambda: compare("out", out, expected).finding)
    return [in_context(finding, "with other values in hidden keys", "hidden_keys")] if finding else []


@functools.lru_cache(maxsize=2)  # The checks of one problem run consecutively.
def _hidden_from_the_middle_row(
    operands: Operands, expectation: Expectation, conventions: Conventions, shared: tuple[int, ...]
) -> tuple[Tensor, Expected] | None:
    """Returns the hidden keys, and the output of the rows that see none of them. Keys share memory along `shared`."""
    middle = (operands.problem.q_len - 1) // 2
    hidden = operands.hidden(slice(middle, middle + 1), conventions).all(2).mT
    for dim in shared:
        hidden = hidden.all(dim, keepdim=True).expand_as(hidden)
    by_score = hidden.mT.unsqueeze(2)
    sees_one = [(by_score & ~operands.hidden(rows, conventions)).any(-1, True) for rows in operands.row_blocks()]
    judged = ~torch.cat(sees_one, dim=-2).flatten(1, 2) & expectation.ordinary_rows
    if not hidden.any() & judged.any():
        return None
    expected = expectation.tensors["out"]
    return hidden, replace(expected, slack=(expected.slack + _ALLOWED_LEAK).masked_fill(~judged, math.inf))


def nan_propagates(call: FirstCall) -> list[Finding]:
    """One NaN in the last row's query reaches the output, as does a NaN in the key or value it weights most."""
    problem, caller = call.problem, call.caller
    if caller.conventions.precision or problem.dropout or not call.out_is_right:
        return []  # An integer format has no NaN, and dropout may drop the NaN.
    if not caller.setup.backend.support.propagates_nan:
        return []
    last = _last_ordinary_row(call.verdict.expectation)
    if not last:
        return []
    item, head, row, top_key = last
    index, key = (item, head, row, 0), (item, head // (problem.heads // problem.kv_heads), top_key, 0)
    # To save a call, half of the problems test K and the others V.
    checksum = zlib.crc32(f"{problem.dtype}{problem.score_shape}{problem.head_dim}{problem.seed}".encode())
    scores_matter = problem.effective_scale != 0 and problem.kv_len > 1 and problem.head_dim
    positions = {"q": index, "kv"[checksum % 2]: key} if scores_matter else {"v": key}
    elements = {}
    # A kernel that raises on NaN does not hide the NaN. The calls before the exception still count.
    with ignoring_exceptions(), contextlib.suppress(Declined):
        for name, position in positions.items():
            if name != "q" and "fp8_cache" in problem.features:
                continue  # Conversions that shift bits, as Triton's interpreter does, read fp8's NaN as 480.
            with caller.changing(name) as (tensor,):
                stored = tuple(min(at, size - 1) for at, size in zip(position, tensor.shape, strict=True))
                tensor[stored].fill_(math.nan)  # An assignment would make the host wait for a GPU.
                elements[name, stored] = caller.forward()[index]
    for (name, stored), found in zip(elements, read_scalars(*elements.values()) if elements else [], strict=True):
        if not math.isnan(found):
            message = f"with NaN in {name}{list(positions[name])}, out{list(index)} is {found:g}, not NaN"
            return [Finding("nan_lost", message, tensor="out", index=index, nan_in=(name, stored))]
    return []


@functools.lru_cache(maxsize=2)
def _last_ordinary_row(expectation: Expectation) -> tuple[int, ...] | None:
    """Returns the row's batch, head and row index, and the key that it weights most."""
    keys = expectation.top_keys.masked_fill(~expectation.ordinary_rows, -1).cpu()
    rows = (keys >= 0).nonzero()[-1:, :3].tolist()
    return (*rows[0], int(keys[tuple(rows[0])])) if rows else None


def output_kept(call: FirstCall) -> list[Finding]:
    """The later calls have left the first call's output alone."""
    out, copy = as_plain_tensor(call.result.outputs["out"]), call.outputs["out"]
    if call.result.declined or same(out.detach().reshape_as(copy), copy):
        return []
    return [Finding("output_overwritten", "a later call changed the output of this one", tensor="out")]


def inference(call: FirstCall) -> list[Finding]:
    """The output is right without gradients too, where a kernel may take another path."""
    problem, caller, backend, first = call.problem, call.caller, call.caller.setup.backend, call.outputs
    if problem.dropout:
        return []  # Without gradients, dropout may keep other weights.
    if first and any(each.tensor not in problem.gradients for each in call.verdict.findings):
        return []  # This test would only repeat the finding.
    if not first and (not problem.grads or backend.unguarded_support.first_unsupported(problem)):
        return []  # The call was declined, and not because of its gradients.
    watch = InputWatch.of(caller.inputs, caller.originals)
    # A call that faults the device cannot be repeated to learn its kernel, so record the kernel now if it may differ.
    may_switch_kernel = not first or (bool(problem.grads) and backend.chooses_a_kernel)
    outputs, found = caller.split_valid_outputs(caller.infer(records_kernel=may_switch_kernel))
    pairs = [(each, first[name]) for name, each in outputs.items()] if first else []
    writes, has_same_bits = watch.findings_and_equality(pairs)
    if "out" in outputs and not (first and (has_same_bits or all(which_are_same(pairs)))):
        found += call.oracle.judge_once(outputs, caller.conventions).findings
    found = [in_context(each, "in inference") for each in found + writes]
    kernel = caller.infer(records_kernel=True).kernel if found else None
    for each in found:
        each.in_inference, each.call, each.kernel = True, in_inference(caller.setup.case).id, kernel
    return found


INVARIANTS = (
    repeatable,
    fair_dropout,
    no_shared_state,
    no_races,
    dv_sum,
    weights_sum,
    hidden_keys,
    nan_propagates,
    output_kept,
    inference,  # This comes last, since its call could restore an overwritten output before `output_kept` sees it.
)
_WITHOUT_REPEATS = (output_kept, inference)  # These apply even if the backend will not repeat the first call.


def check_invariants(call: FirstCall, findings: list[Finding]) -> None:
    """Adds to `findings` along the way, so that they survive an exception in a later call."""
    can_repeat = not call.result.declined
    for invariant in (*INVARIANTS, *(STATE_INVARIANTS if tests_state(call) else ())):
        if invariant in STATE_INVARIANTS and any(each.kind not in LESS_SEVERE for each in findings):
            return  # They would only repeat the finding.
        if any(each.kind in UNREPEATABLE for each in findings):
            return  # No two calls of such a kernel can be compared.
        try:
            if can_repeat or invariant in _WITHOUT_REPEATS:
                findings += invariant(call)
        except MalformedOutput as later:
            can_repeat = False
            findings.append(later.finding)
        except Declined as refusal:
            can_repeat = False
            if not call.has_verdict:  # A kernel may decline some values, so report that only if nothing was compared.
                call.result.declined = str(refusal)
