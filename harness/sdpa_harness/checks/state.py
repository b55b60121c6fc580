"""The invariants on state: what a kernel keeps between calls, and torch's modes, must not change its results.

They take six more forwards and three more backwards. So only small calls with normal values get them.
"""

import contextlib
from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from sdpa_cases.generate.order import tiles
from sdpa_cases.packed import PackedProblem
from sdpa_cases.problem import Problem
from sdpa_cases.tensors import copy_of, inputs_from_buffers
from sdpa_harness.backends import CallResult
from sdpa_harness.backends.packed import PackedBackend
from sdpa_harness.checks.calls import as_kernel, ignoring_exceptions, in_inference
from sdpa_harness.checks.first_call import FirstCall
from sdpa_harness.oracle.bits import same
from sdpa_harness.oracle.budget import Expected
from sdpa_harness.oracle.compare import as_plain_tensor, in_context
from sdpa_harness.origins import origin_of
from sdpa_harness.results.records import Finding, Kind

_MAX_TILES = 64
_AUTOCAST_ERROR = 1 / 16  # Under autocast, results may differ by this share of their largest element without a test.


def tests_state(call: FirstCall) -> bool:
    """The built-in guards keep no state, so the check without them is enough."""
    guard = call.caller.setup.check.key.guard
    has_built_in_guard = guard and not origin_of(guard).is_users_code
    is_plain = call.problem.values == "normal" and not call.problem.dropout
    return is_plain and not has_built_in_guard and tiles(call.caller.setup.case) <= _MAX_TILES


def _judged(call: FirstCall, result: CallResult, context: str, kind: Kind) -> list[Finding]:
    outputs, findings = call.caller.split_valid_outputs(result)
    if changed := {name: found for name, found in outputs.items() if not same(found, call.outputs[name])}:
        # `out` tells the oracle how the kernel treats fully masked rows.
        findings += call.oracle.judge_once({"out": call.outputs["out"]} | changed, call.caller.conventions).findings
    return [in_context(each, context, kind) for each in findings]


def _unwatched() -> CallResult:
    return CallResult(records_kernel=False)


def _has_plain_backward(call: FirstCall) -> bool:
    return bool(call.problem.grads) and call.problem.autograd == "plain" and call.problem.is_dense


def no_left_over(call: FirstCall) -> list[Finding]:
    """A call is right after one on the same tensors with other contents, as with a static cache.

    That shows a mask or K that is cached by identity, and scratch memory that is read before it is written.
    """
    result = _after_other_contents(call, call.problem)
    return _judged(call, result, "after a call on the same tensors, which were then changed in place", "left_over")


def _after_other_contents(call: FirstCall, problem: Problem) -> CallResult:
    """Makes two forwards on tensors that the kernel has not seen. Only the second has the case's values."""
    setup, originals, result = call.caller.setup, call.caller.originals, _unwatched()
    buffers = {name: copy_of(buffer, problem) for name, buffer in originals.items()}
    inputs = replace(inputs_from_buffers(buffers, call.problem, setup.case.placements()), grad_out=None)
    inputs = inputs if problem.grads else inputs.for_inference()
    factor = (
        -1 if call.caller.conventions.precision else -16
    )  # An approximate kernel may carry a scale over on purpose.
    if isinstance(setup.backend, PackedBackend):  # It would get new buffers in each call.
        with as_kernel(result, setup):
            steps = setup.backend.prepare_static_call(problem, inputs, result)
            other_values = {name: view.detach().flip(0) * factor for name, view in inputs.views.items()}
            for step, values in ((_in_other_places(problem), other_values), (problem, inputs.views)):
                setup.timer.start_call()
                steps.load(step, values)
                steps.launch()
            steps.collect()
        return result
    for name, buffer in buffers.items():
        if name == "mask":
            buffer.fill_(buffer.dtype == torch.bool)  # This shows every key.
        else:
            buffer.mul_(factor)
    with ignoring_exceptions(), as_kernel(other := _unwatched(), setup):
        setup.backend.run(problem, inputs, setup.guard, other, interleave=False)
    for name, buffer in buffers.items():
        buffer.copy_(originals[name])
    with as_kernel(result, setup):
        setup.backend.run(problem, inputs, setup.guard, result, interleave=False)
    return result


def _in_other_places(problem: Problem) -> Problem:
    """Returns the same packed requests in reverse order and in other blocks, so that they fit the same buffers."""
    assert isinstance(problem, PackedProblem)
    requests = ".".join(reversed(problem.requests.split(".")))
    return replace(problem, requests=requests, shuffled=bool(problem.block) and not problem.shuffled)


def second_backward(call: FirstCall) -> list[Finding]:
    """A backward leaves earlier gradients alone, and with `retain_graph` it can be repeated. It may refuse that."""
    caller = call.caller
    if not _has_plain_backward(call):
        return []
    with ignoring_exceptions():
        result = caller.call(_unwatched(), backward=False)
        # With the negated grad_out, a workspace ends up holding other numbers than the first call returned.
        grad_out = caller.inputs.buffers["grad_out"].neg_()
        try:
            caller.backward(result, retain_graph=True)
        finally:
            grad_out.neg_()
        for name in call.problem.gradients:
            kept, copy = as_plain_tensor(call.result.outputs[name]), call.outputs[name]
            if not same(kept.reshape_as(copy), copy):
                return [Finding("output_overwritten", f"a later backward changed the {name} of this one", tensor=name)]
        return _judged(call, caller.backward(result), "in a second backward, with retain_graph", "second_backward")
    return []


def inference_mode(call: FirstCall) -> list[Finding]:
    """Nothing is left over in inference mode, where tensors have no version counter. It may refuse that mode."""
    setup = call.caller.setup
    if setup.backend.time_factor > 1:
        return []  # A library would compile again.
    with ignoring_exceptions():
        with torch.inference_mode():
            result = _after_other_contents(call, in_inference(setup.case).problem)
        findings = _judged(call, result, "in inference mode", "inference_mode")
        return [msgspec.structs.replace(each, in_inference=True) for each in findings]
    return []


def autocast(call: FirstCall) -> list[Finding]:
    """Under autocast, a user's code is as right as unfused attention in half precision. It may refuse that."""
    caller, setup, problem = call.caller, call.caller.setup, call.problem
    is_users_code = not setup.backend.name or setup.guard
    if not is_users_code or problem.dtype == "fp64" or problem.data:
        return []
    if call.verdict.padding_rows:
        return []  # Their fill may become -inf in half precision.
    half, outputs = "fp16" if problem.dtype == "fp16" else "bf16", dict[str, Tensor]()
    with ignoring_exceptions(), contextlib.suppress(RuntimeError):  # Some devices have no autocast.
        with torch.autocast(setup.device.type, torch.float16 if half == "fp16" else torch.bfloat16):
            result = caller.call(_unwatched(), backward=False)
        if "out" in result.outputs and _has_plain_backward(call):
            result.outputs |= caller.backward(result).outputs
        outputs, malformed = caller.split_valid_outputs(result)
        if wrong := [each for each in malformed if each.kind != "dtype"]:  # Autocast may change the dtype.
            return [in_context(each, "under autocast", "autocast") for each in wrong]
    expected = call.verdict.expectation.tensors
    if all(_is_near(found, call.outputs[name], expected[name]) for name, found in outputs.items()):
        return []
    coarse = replace(caller.conventions, unfused=True, precision=caller.conventions.precision or half)
    return [in_context(each, "under autocast", "autocast") for each in call.oracle.judge(outputs, coarse).findings]


def _is_near(found: Tensor, first: Tensor, expected: Expected) -> bool:
    if (expected.value.abs() <= expected.budget).all():  # A gradient of 0 holds only rounding, which autocast changes.
        return bool(found.isfinite().all())
    return bool((found - first).abs().max() <= _AUTOCAST_ERROR * first.abs().max())


# A kernel may keep a tensor from inference mode, which is of no use to a backward. So that mode comes last.
STATE_INVARIANTS = (second_backward, no_left_over, autocast, inference_mode)
