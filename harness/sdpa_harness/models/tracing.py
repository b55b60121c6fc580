"""Runs a model once, and records what it computes: its attention layers' outputs, its own, and its gradients."""

import contextlib
import dataclasses
import numbers
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from sdpa_harness.capturing.hooks import hidden_from_program
from sdpa_harness.capturing.intercept import Call, intercepting
from sdpa_harness.models.isolation import compiling, original_torch
from sdpa_harness.models.loading import Model
from sdpa_harness.models.precision import is_in_backward
from sdpa_harness.oracle.fingerprints import digest_of, sample_of

Role = Literal["layer", "output", "gradient"]
# Of a larger tensor, this many evenly spaced elements are kept. Its digest covers them all.
_MAX_ELEMENTS: dict[Role, int] = {"layer": 2**16, "output": 2**21, "gradient": 2**12}
_MAX_LAYER_ELEMENTS = 2**19  # A layer that runs in a loop, as in `generate`, is recorded until it has given so many.


class Key(NamedTuple):
    role: Role
    name: str
    number: int = 0  # This counts a layer's passes, or the model's outputs.


class Recorded(NamedTuple):
    description: str
    shape: torch.Size
    sample: Tensor
    digest: int
    passes: int  # By then, some layer had run this many times.
    tokens: int | None  # This is a checksum of the tokens and beams that the model has chosen so far, if any.

    def follows_same_tokens(self, other: "Recorded | None") -> bool:
        return other is not None and self.tokens is not None and self.tokens == other.tokens


Trace = dict[Key, Recorded]
Attend = Callable[[Call, str], Tensor]  # This computes a call, and gets the name of the layer that makes it.


def trace(
    model: Model, attend: Attend, layers: set[str], mode: contextlib.AbstractContextManager[Any] | None = None
) -> Trace:
    """`layers` names the modules to record, and gains each that calls SDPA. The model runs within `mode`."""
    recorded: Trace = {}
    passes: Counter[str] = Counter()
    elements: Counter[str] = Counter()
    choices: list[int] = []

    def add(key: Key, description: str, tensor: Tensor) -> None:
        with original_torch(), hidden_from_program():
            tensor = tensor.detach()
            tensor = tensor.to_padded_tensor(0) if tensor.is_nested else tensor.to_dense()
            sample, tokens = sample_of(tensor, _MAX_ELEMENTS[key.role]), hash(tuple(choices)) if choices else None
            most = max(passes.values(), default=0)
            recorded[key] = Recorded(description, tensor.shape, sample, digest_of(tensor), most, tokens)

    def note_choice(indices: Tensor) -> None:
        with original_torch(), hidden_from_program():
            choices.append(digest_of(indices))

    def index_select(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
        if choices:  # Beam search reorders its cache in this way. Two runs can choose one token for different beams.
            note_choice(index)
        return torch.index_select(tensor, dim, index)

    def on_call(call: Call) -> Tensor:
        layers.add(layer := model.names.current())
        with original_torch(), compiling(is_allowed=True):
            return attend(call, layer)

    def after_module(module: nn.Module, args: tuple[Any, ...], output: object) -> None:
        name = model.names.of(module)
        if isinstance(module, nn.Embedding) and args and passes:
            note_choice(args[0])
        if name and name in layers and not is_in_backward():  # A checkpoint runs a layer again in the backward.
            passes[name] += 1
            if elements[name] < _MAX_LAYER_ELEMENTS and (first := next(_tensors_of(output, name), None)):
                elements[name] += min(first[1].numel(), _MAX_ELEMENTS["layer"])
                add(Key("layer", name, passes[name]), f"the output of {name}", first[1])

    run, leaves = model.start()
    watching_beams = mock.patch.object(Tensor, "index_select", index_select)
    with (
        register_module_forward_hook(after_module),
        watching_beams,
        intercepting(on_call),
        mode or contextlib.nullcontext(),
    ):
        output = run()
    outputs = list(_tensors_of(output, "output")) or _tensors_of(getattr(output, "__dict__", None), "output")
    for number, (description, tensor) in enumerate(outputs):
        add(Key("output", "", number), description, tensor)
    for name, leaf in leaves.items():
        if leaf.requires_grad and any(each.grad is not None for each in leaves.values()):
            gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            add(Key("gradient", name), f"the gradient of {name}", gradient)
    return recorded


def digests(run: Trace, *roles: str) -> dict[Key, int]:
    return {key: each.digest for key, each in run.items() if not roles or key.role in roles}


def have_same_shape(key: Key, *runs: Trace) -> bool:
    return all(key in run for run in runs) and len({run[key].shape for run in runs}) == 1


def _tensors_of(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    """Yields every number, image and text in a model's output as a tensor. Other objects, such as caches, give none."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, str):
        yield path, torch.tensor(list(value.encode(errors="replace")), dtype=torch.uint8)
    elif isinstance(value, numbers.Real) or hasattr(value, "__array_interface__"):
        if (array := np.array(value)).dtype.kind in "biuf":
            yield path, torch.from_numpy(array)
    elif isinstance(value, Mapping) or dataclasses.is_dataclass(value):
        for name, each in (value if isinstance(value, Mapping) else vars(value)).items():
            yield from _tensors_of(each, f"{path}.{name}")
    elif isinstance(value, list | tuple):
        for at, each in enumerate(value):
            yield from _tensors_of(each, f"{path}[{at}]")
