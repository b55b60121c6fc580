"""Looks for a simple mistake, such as an ignored mask, that would explain a kernel's wrong output. Runs in a worker."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sdpa_cases import CaseError
from sdpa_cases.facts import TENSOR_NAMES
from sdpa_cases.layouts import Placement
from sdpa_cases.problem import Problem
from sdpa_harness.checks.calls import Caller, KernelRaised, Setup
from sdpa_harness.oracle.conventions import Conventions, Precision
from sdpa_harness.oracle.reference import Interpretation, Operands

Tensors = dict[str, Tensor]

_TOLERANCE = 8  # A mistake must match the output to within this many rounding errors of its largest element.
_MARGIN = 4  # The right answer must be this many times further from the output than the mistake's answer is.
_IGNORED_FEATURES: dict[str, dict[str, Any]] = {
    "the softcap is ignored": {"softcap": 0.0},
    "ALiBi is ignored": {"alibi": False},
    "the sinks are ignored": {"sinks": False, "grads": ""},
    "the window is ignored": {"left": -1, "right": -1},
    "the causal diagonal runs through the top-left corner": {"past": 0, "offset": ""},
    "the key lengths are ignored": {"lengths": "none"},
}


def explanation(setup: Setup) -> str | None:
    """Returns a description of the first mistake that reproduces the kernel's output."""
    try:
        for earlier in setup.case.calls()[:-1]:
            Caller(setup.on(earlier)).call()
        caller = Caller(setup)
        for buffer in caller.inputs.buffers.values():  # With NaN as padding, all wrong strides would look alike.
            buffer.copy_(torch.where(buffer != buffer, torch.randn(buffer.shape).to(buffer), buffer))
        outputs, _ = caller.split_valid_outputs(caller.call(backward=False))
    except KernelRaised:
        return None
    if "out" not in outputs:
        return None
    problem, found = caller.problem, outputs["out"].cpu().double()
    given = {name: view for name, view in caller.inputs.views.items() if name != "grad_out"}
    if "mask" in given:
        given["mask"] = given["mask"].expand(problem.score_shape)

    def distance(problem: Problem, given: Tensors, conventions: Conventions = caller.conventions) -> float:
        operands = Operands(problem, torch.device("cpu"), given)
        out = torch.cat([rows.out for rows in operands.blocks(Interpretation(conventions))], dim=-2).flatten(1, 2)
        return float(((found - out).abs().max() / out.abs().max()).nan_to_num(nan=math.inf))

    fits = {text: distance(other, tensors) for text, other, tensors in _mistakes(problem, given)}
    if problem.causal:
        corner = "bottom_right" if caller.conventions.causal == "top_left" else "top_left"
        text = f"the causal diagonal runs through the {corner.replace('_', '-')} corner"
        fits[text] = distance(problem, given, replace(caller.conventions, causal=corner))
    rounding = Precision.of(problem, caller.conventions).unit
    limit = min(_TOLERANCE * rounding, distance(problem, given) / _MARGIN)
    for text, error in fits.items():
        if error < limit:
            return text
    return None if found.any() else "the output is all zeros"


def _mistakes(problem: Problem, given: Tensors) -> Iterator[tuple[str, Problem, Tensors]]:
    """Yields each mistake's description, and the problem and tensors on which a correct kernel gives that result."""
    if (mask := given.get("mask")) is not None:
        yield "the mask is ignored", problem, {name: given[name] for name in "qkv"}
        visible = mask if mask.dtype == torch.bool else mask > -(2**13)
        later_rows = torch.arange(problem.q_len, device=mask.device)[:, None] > 0
        masks = {
            "the mask is inverted": ~visible,
            "the first batch item's mask is used for all": mask[:1],
            "the first head's mask is used for all": mask[:, :1],
            "the mask is applied to the first row alone": visible | later_rows,
            "a bool mask is added to the scores as 0 and 1": mask.cpu().double(),
            "the mask is scaled with the scores": mask.cpu().double() * problem.effective_scale,
        }
        yield from ((text, problem, given | {"mask": other}) for text, other in masks.items())
    ignored: dict[str, dict[str, Any]] = {}
    if problem.is_causal:
        ignored["is_causal is ignored"] = {"causal": False, "and_causal": False}
    if not problem.is_rotated:
        ignored |= {text: axes for text, axes in _IGNORED_FEATURES.items() if axes.keys() & problem.features.keys()}
    for text, axes in ignored.items():
        own = {axis: value for axis, value in axes.items() if axis in vars(problem)}  # Only ONNX cases have `past`.
        with contextlib.suppress(CaseError):  # Other features of the case may require the ignored feature.
            yield text, replace(problem, **own), given
    scales = {
        "the default scale is used": None,
        "no scale is applied": 1.0,
        "the scale's sign is lost": -problem.effective_scale,
    }
    yield from ((text, replace(problem, scale=scale), given) for text, scale in scales.items())
    if problem.broadcast == "none":
        heads = torch.arange(problem.heads)
        pairings = {"head h reads KV head h mod Hkv": heads % problem.kv_heads, "every head reads KV head 0": heads * 0}
        for text, index in pairings.items():
            wrong = {name: given[name][:, index] for name in "kv"}
            yield f"the wrong KV head: {text}", replace(problem, kv_heads=problem.heads), given | wrong
    yield from ((text, problem, given | wrong) for text, wrong in _wrong_strides(given))


def _wrong_strides(given: Tensors) -> Iterator[tuple[str, Tensors]]:
    actual = {name: dict(enumerate(given[name].stride())) for name in "qkv"}
    dense = {name: dict(enumerate(Placement.dense(tuple(given[name].shape)).strides)) for name in "qkv"}
    for name in "qkv":
        choices = {"is read as if it were contiguous": dense[name]}
        sources = {"a contiguous": dense[name], **{f"{TENSOR_NAMES[each]}'s": actual[each] for each in "qkv"}}
        for dim, word in enumerate(("batch", "head", "row", "last")):
            for whose, theirs in sources.items():
                choices[f"is read with {whose} {word} stride"] = actual[name] | {dim: theirs[dim]}
        choices |= {f"is read with {TENSOR_NAMES[other]}'s strides": actual[other] for other in "qkv"}
        for text, strides in choices.items():
            if strides != actual[name]:
                yield f"strides are ignored: {TENSOR_NAMES[name]} {text}", {name: restrided(given[name], strides)}
    all_contiguous = {name: restrided(given[name], dense[name]) for name in "qkv"}
    yield "strides are ignored: Q, K and V are read as if contiguous", all_contiguous


def restrided(tensor: Tensor, strides: dict[int, int], shift: int = 0) -> Tensor:
    """Returns what a kernel reads with those strides. Unlike a real read, it wraps around at the buffer's end."""
    memory = tensor.new_empty(0).set_(tensor.untyped_storage())
    address = torch.tensor(tensor.storage_offset() + shift, device=tensor.device)
    for dim, size in enumerate(tensor.shape):
        address = address[..., None] + strides.get(dim, tensor.stride(dim)) * torch.arange(size, device=tensor.device)
    return memory[address % len(memory)]
