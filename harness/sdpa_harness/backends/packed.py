"""Calls kernels for packed requests, as `kernel(query, key, value, out, batch)`, on buffers like a serving engine's.

Packed requests are sequences of different lengths whose tokens are concatenated without padding between them.
A step is one call, with new lengths and values in the same buffers. The dense form is the equivalent padded batch.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from sdpa_cases.features import CACHE_SCALES, KEYWORDS, per_head
from sdpa_cases.packed import FEATURES, GARBAGE, PackedProblem, Packing
from sdpa_cases.problem import Problem
from sdpa_cases.tensors import MARGIN, Inputs, new_buffer, uninitialized_buffer
from sdpa_cases.values import quantize, torch_dtype, values
from sdpa_harness.backends import Backend, CallResult, Declined, StaticCall, declining
from sdpa_harness.backends.declarations import attribute_of
from sdpa_harness.backends.spec import Support
from sdpa_harness.guards.built_in import Guard
from sdpa_harness.oracle.bits import InputWatch, margins, same
from sdpa_harness.oracle.compare import check_form

# Every packed kernel gets these features through `batch`. Any other feature needs a keyword parameter.
BATCH_FEATURES = ("left", "softcap", *(name for name in FEATURES if name not in KEYWORDS))
PACKED_CALLS = Support(packed=True, replay="any", gradients=False, features=BATCH_FEATURES)


@dataclass(kw_only=True)
class Batch:
    """Describes a packed call. A row is one sequence. The tensors are int32, on the device, at fixed addresses."""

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
    """Allocates the buffers, and fills them from the dense (padded) form of the requests."""

    def __init__(self, problem: PackedProblem, device: torch.device) -> None:
        self._problem, self._packing, self._device = problem, Packing(problem), device
        self._garbage = math.nan if problem.unused == "nan" else GARBAGE
        self._watched: dict[str, Tensor] = {}
        self._shared: dict[str, Tensor] = {}  # K and V may lie in one buffer.
        self._unused: list[Tensor] = []  # Each step fills these with garbage before it writes its values.
        self.tensors = {name: self._allocate(name) for name in ("q", "k", "v", "out")}
        first = self._packing.step(problem.steps[0]).metadata
        self._metadata = {name: torch.tensor(each, dtype=torch.int32, device=device) for name, each in first.items()}
        self.batch = Batch(**self._metadata, host_kv_lens=[], **self._packing.settings())  # type: ignore[arg-type]
        scales = CACHE_SCALES if problem.fp8_cache else {}
        self.scales = {f"{name}_scale": torch.tensor(scale, device=device) for name, scale in scales.items()}

    def _allocate(self, name: str) -> Tensor:
        problem, placement, is_cache = self._problem, self._packing.placement(name), name in ("k", "v")
        dtype = torch.float8_e4m3fn if is_cache and problem.fp8_cache else torch_dtype(problem.dtype)
        if is_cache and problem.far:  # The blocks between block 0 and the used ones are never touched.
            memory, block = uninitialized_buffer(placement.extent, dtype, self._device), placement.strides[0]
            start, end = memory[: MARGIN + block], memory[MARGIN + block * (1 + self._packing.skipped_blocks) :]
            self._watched |= {f"block 0 of {name}": start.fill_(math.nan), name: end.fill_(math.nan)}
            self._unused += [start[MARGIN:], end[:-MARGIN]]
        elif placement.shared in self._shared:
            memory = self._shared[placement.shared]
        else:
            views = [self._packing.placement(each) for each in ("kv" if placement.shared else [name])]
            memory = self._shared[placement.shared or name] = new_buffer(problem, views, dtype, self._device)
            if name == "out":
                self._watched[name] = memory[:MARGIN] if problem.fenced else margins(memory)
            else:
                self._watched[name] = memory
                self._unused.append(memory[MARGIN:][: placement.extent])
        return memory.as_strided(placement.shape, placement.strides, MARGIN + placement.offset)

    def load(self, step: PackedProblem, dense: Mapping[str, Tensor]) -> None:
        """Writes a step's metadata and values into the buffers. `out` keeps what the step before left in it."""
        # The requests share the prefix's blocks, unless a test has changed the values of one request.
        prefixes = (dense[name][:, :, : step.prefix] for name in "kv")
        packed = self._packing.step(step, sharing=all(same(each, each[:1]) for each in prefixes))
        for name, numbers in packed.metadata.items():
            self._metadata[name].copy_(torch.tensor(numbers))
        self.batch.host_kv_lens = [row.keys + step.host_excess if row.keys else 0 for row in packed.rows]
        for memory in self._unused:
            memory.fill_(self._garbage)
        (requests,) = step.requests_by_step
        self._step = step
        tokens = [(item, at) for item, request in enumerate(requests) for at in range(request.queries)]
        self._tokens = torch.tensor(tokens, device=self._device).T
        self._write_tokens(self.tensors["q"], dense["q"])
        if step.grads:  # A loss ignores the padding tokens.
            self.grad_out = self._write_tokens(torch.zeros_like(self.tensors["out"]), dense["grad_out"])
        places = {}  # This gives the request and the position of the key in each slot of the cache.
        for row, slots in zip(packed.rows, packed.slots, strict=True):
            places.update({slot: (row.owner, at) for at, slot in enumerate(slots)})
        self._keys = torch.tensor(list(places.values()), device=self._device).T
        self._slots = torch.tensor(list(places), device=self._device)
        for name in "kv":
            cache, used = self.tensors[name], dense[name].to(self._device)[self._keys[0], :, self._keys[1]]
            if step.fp8_cache:  # Few operators support fp8, so it is moved as bytes.
                cache, used = cache.view(torch.uint8), quantize(used, CACHE_SCALES[name]).view(torch.uint8)
            cache[(self._slots // step.block, self._slots % step.block) if step.block else self._slots] = used

    def _write_tokens(self, packed: Tensor, dense: Tensor) -> Tensor:
        item, row = self._tokens
        packed[: len(item)] = dense.to(self._device)[item, :, row]
        return packed

    def in_dense_form(self, name: str, packed: Tensor) -> Tensor:
        """Returns an output as the padded call would give it. Padding tokens and unused slots are ignored."""
        problem, packed = self._step, packed.detach()
        if name == "dsinks":
            return packed
        dense = packed.new_zeros(problem.passed_shape({"out": "grad_out", **problem.gradients}.get(name, name)))
        if name == "lse":  # A row with no query sees no key.
            dense += dense.new_tensor(per_head(problem).get("sinks", [-math.inf]))[:, None]
        (item, position), rows = (self._keys, self._slots) if name in ("dk", "dv") else (self._tokens, slice(None))
        dense[item, :, position] = packed[rows][: len(item)]
        return dense

    def watch(self) -> InputWatch:
        """Returns a detector of stray writes. A kernel may write only to `out`, and not to the memory around it."""
        views = {name: self.tensors[name] for name in "qkv"} | self._metadata | self.scales
        whole = {name: each.view(-1) for name, each in self.scales.items()} | self._metadata
        return InputWatch(views, self._watched | whole)


class PackedBackend(Backend):
    @classmethod
    def of(cls, function: Callable[..., Any], support: Support) -> "PackedBackend":
        """Returns the backend for a user's function that is marked with `@packed`."""
        features = tuple(name for name in FEATURES if name in BATCH_FEATURES or name in support.features)
        is_eager = getattr(function, "_replays_eagerly", False)
        return cls(function=function, support=replace(support, features=features), replays_eagerly=is_eager)

    def kernel(self, result: CallResult, problem: Problem) -> Callable[..., Any]:
        return self.load_function()

    def run(
        self, problem: Problem, inputs: Inputs, guard: Guard | None, result: CallResult, *, interleave: bool
    ) -> None:
        static_call = self.prepare_static_call(problem, inputs, result)
        static_call.load(problem, inputs.views)
        static_call.launch()
        static_call.collect()

    def repeater(self, problem: Problem, inputs: Inputs, guard: Guard | None) -> Callable[[], dict[str, Any]]:
        static_call = self.prepare_static_call(problem, inputs, CallResult(records_kernel=False))
        static_call.load(problem, inputs.views)

        def again() -> dict[str, Any]:
            static_call.launch()
            return static_call.outputs()

        return again

    def prepare_static_call(self, problem: Problem, inputs: Inputs, result: CallResult) -> "_PackedStaticCall":
        if not isinstance(problem, PackedProblem):
            raise Declined("takes only packed requests, as in the suite decode")
        self.require_features(problem)
        if unsupported := self.support.first_unsupported(problem):
            raise Declined(f"declares no support for {unsupported}")
        result.kernel = self.kernel_name(inputs.q.device) or result.kernel
        return _PackedStaticCall(self.kernel(result, problem), problem, inputs, result)


class _PackedStaticCall(StaticCall):
    def __init__(self, kernel: Callable[..., Any], problem: PackedProblem, inputs: Inputs, result: CallResult) -> None:
        super().__init__(inputs, kernel)
        self._problem, self._result = problem, result
        self._buffers = PackedBuffers(problem, inputs.q.device)
        self._keywords: dict[str, Any] = {**inputs.per_head, **self._buffers.scales}
        if problem.lse:
            self._keywords["return_lse"] = True

    def load(self, step: Problem, dense: dict[str, torch.Tensor] | None = None) -> None:
        assert isinstance(step, PackedProblem)
        self._buffers.load(step, dense or values(step))
        self._watch = self._buffers.watch()
        if prepare := attribute_of(self._kernel, "prepare"):
            with declining():
                prepare(self._buffers.batch)

    def launch(self) -> None:
        tensors, gradients = self._buffers.tensors, self._problem.gradients
        if gradients:
            tensors = {name: each.detach().requires_grad_(name in gradients.values()) for name, each in tensors.items()}
        with declining():
            returned = self._kernel(*tensors.values(), self._buffers.batch, **self._keywords)
            out = tensors["out"]
            self._packed: dict[str, Any] = {"out": out, "lse": returned} if self._problem.lse else {"out": out}
            if self._inputs.grad_out is None:
                return
            self._packed |= dict.fromkeys(gradients)
            if out.requires_grad:
                leaves = [(tensors | self._inputs.per_head)[name] for name in gradients.values()]
                found = torch.autograd.grad(out, leaves, self._buffers.grad_out, materialize_grads=True)
                self._packed |= zip(gradients, found, strict=True)

    def outputs(self) -> dict[str, Any]:
        dense = self._buffers.in_dense_form
        return {name: None if found is None else dense(name, found) for name, found in self._packed.items()}

    def collect(self) -> None:
        out, self._result.findings = self._packed["out"], self._watch.findings()
        lse = self._packed.get("lse")
        if self._problem.lse and (malformed := check_form("lse", lse, out.shape[:2], torch.float32, out.device)):
            self._result.findings.append(malformed)
            del self._packed["lse"]
        self._result.outputs = self.outputs()

    def buffers(self) -> dict[str, torch.Tensor]:
        batch = self._buffers.batch
        return {name: each for name, each in (vars(batch) | batch.buffers).items() if isinstance(each, torch.Tensor)}
