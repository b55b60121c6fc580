"""Allocates a serving engine's buffers, and fills them from the dense form of its requests."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sdpa_cases.kinds.packed import PackedProblem
from sdpa_cases.operands.packing import JUNK, Packing
from sdpa_cases.operands.tensors import MARGIN, poisoned_buffer
from sdpa_cases.operands.values import torch_dtype
from sdpa_harness.oracle.bits import same
from sdpa_harness.oracle.input_watch import InputWatch, margins


@dataclass(kw_only=True)
class Batch:
    """What a packed kernel is told of its rows. The tensors are int32, on the device, and never move."""

    query_start: Tensor  # Its rows + 1 entries give where each row's tokens start. Later tokens are padding.
    kv_lens: Tensor  # This is each row's number of keys, its own new tokens included.
    block_table: Tensor | None = None  # It is (rows, blocks), for K and V of (blocks, block size, KV heads, features).
    key_start: Tensor | None = None  # It has rows + 1 entries, for K and V of (keys, KV heads, features).
    host_kv_lens: list[int]  # These upper bounds on kv_lens are for planning on the host.
    max_queries: int  # This bound and max_keys hold for all steps.
    max_keys: int
    causal: bool  # If it is set, a row's last query lines up with its last key.
    window: int | None  # A query sees this many keys before its own.
    softcap: float | None
    scale: float
    buffers: dict[str, Tensor] = field(default_factory=dict)  # The kernel keeps its own tensors here between steps.


class PackedBuffers:
    def __init__(self, problem: PackedProblem, device: torch.device) -> None:
        self._packing, self._device = Packing(problem), device
        self._junk = math.nan if problem.unused == "nan" else JUNK
        self._memory: dict[str, Tensor] = {}
        self.tensors: dict[str, Tensor] = {}
        for name in ("q", "k", "v", "out"):
            placement = self._packing.placement(name)
            self._memory[name] = poisoned_buffer(placement.extent, torch_dtype(problem.dtype), device)
            self.tensors[name] = self._memory[name].as_strided(placement.shape, placement.strides, MARGIN)
        first = self._packing.step(problem.steps[0]).metadata
        self._metadata = {name: torch.tensor(each, dtype=torch.int32, device=device) for name, each in first.items()}
        self.batch = Batch(**self._metadata, host_kv_lens=[], **self._packing.settings())  # type: ignore[arg-type]

    def load(self, step: PackedProblem, dense: Mapping[str, Tensor]) -> None:
        """Writes a step's metadata and values into the buffers. `out` keeps what the step before left in it."""
        # An invariant may have changed one request's copy of the prefix.
        prefixes = (dense[name][:, :, : step.prefix] for name in "kv")
        packed = self._packing.step(step, sharing=all(same(each, each[:1]) for each in prefixes))
        for name, numbers in packed.metadata.items():
            self._metadata[name].copy_(torch.tensor(numbers))
        self.batch.host_kv_lens = [row.keys and row.keys + step.host_excess for row in packed.rows]
        for name in "qkv":
            self._memory[name][MARGIN:][: self._packing.placement(name).extent].fill_(self._junk)
        (given,) = step.requests_by_step
        self._tokens = self._index([(item, at) for item, each in enumerate(given) for at in range(each.queries)])
        self._dense_shape = step.shape("grad_out")
        self.tensors["q"][: self._tokens.shape[1]] = dense["q"].to(self._device)[self._tokens[0], :, self._tokens[1]]
        places = {
            slot: (row.owner, at)
            for row, slots in zip(packed.rows, packed.slots, strict=True)
            for at, slot in enumerate(slots)
        }
        (item, key), slots = self._index(list(places.values())), torch.tensor(list(places), device=self._device)
        for name in "kv":
            cache = self.tensors[name]
            cache.view(-1, *cache.shape[-2:])[slots] = dense[name].to(self._device)[item, :, key]

    def _index(self, pairs: list[tuple[int, int]]) -> Tensor:
        return torch.tensor(pairs, device=self._device).T

    def dense_output(self) -> Tensor:
        """Returns the output in dense form, with zeros where a request has no query. Padding tokens are ignored."""
        out, (item, row) = self.tensors["out"], self._tokens
        dense = out.new_zeros(self._dense_shape)
        dense[item, :, row] = out[: len(item)]
        return dense

    def watch(self) -> InputWatch:
        """Returns a watch for stray writes. A kernel may write only to `out`, and not to the margins around it."""
        views = {name: self.tensors[name] for name in "qkv"} | self._metadata
        return InputWatch(views, self._memory | {"out": margins(self._memory["out"])} | self._metadata)
