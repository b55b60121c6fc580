"""Runs attention under torch.compile. Dynamo falls back silently, so each call proves that compiled code ran."""

import functools
import math
import re
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._inductor.compile_fx
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Report = dict[str, Any]

_KERNELS = {
    "aten::_scaled_dot_product_flash_attention_for_cpu": "cpu",
    "aten::_scaled_dot_product_flash_attention": "flash",
    "aten::_scaled_dot_product_efficient_attention": "efficient",
    "aten::_scaled_dot_product_cudnn_attention": "cudnn",
}
# This matches torch's errors that say it has no such kernel.
_REFUSAL = re.compile(r"(NotImplementedError|NYI)(?:: |\(')([^'\n]*)")


class _Compiled:
    """A function compiled for just one set of shapes and options, so that it never reaches the recompile limit."""

    def __init__(self, function: Any) -> None:
        copy = types.FunctionType(function.__code__.replace(), function.__globals__, argdefs=function.__defaults__)
        self._function = torch.compile(copy, backend=self._inductor, fullgraph=True, dynamic=False)
        self._runs = 0
        self._refusal: str | None = None
        self.kernel: str | None = None  # This names the fused SDPA kernel in the compiled code, if it has one.

    def _inductor(self, graph: Any, examples: Any) -> Callable[..., Any]:
        compiled: Any = torch._inductor.compile_fx.compile_fx(graph, examples)

        def counted(*args: Any) -> Any:
            self._runs += 1
            return compiled(*args)

        return counted

    def __call__(self, *args: Any) -> Tensor:
        if self._refusal:
            raise NotImplementedError(self._refusal)
        before = self._runs
        try:
            out: Tensor = self._function(*args)
        except Exception as error:
            if refusal := _REFUSAL.search(f"{type(error).__name__}: {error}"):
                self._refusal = refusal[2]
                raise NotImplementedError(self._refusal) from None
            raise
        if self._runs == before:
            raise RuntimeError("the call ran without its compiled code")
        if not before:
            with torch.autograd.profiler.profile() as profile:
                self._function(*args)
            ops = (event.name for event in profile.function_events)
            self.kernel = next((_KERNELS[op] for op in ops if op in _KERNELS), None)
        return out


@functools.lru_cache(maxsize=256)
def _cached(function: Any, metadata: object) -> _Compiled:
    return _Compiled(function)


def _compiled_for(function: Any, *args: Any) -> _Compiled:
    def metadata(arg: Any) -> object:
        return (arg.shape, arg.stride(), arg.dtype, arg.device, arg.requires_grad) if torch.is_tensor(arg) else arg

    return _cached(function, tuple(map(metadata, args)))


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Any) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, **dict(options))


def compiled(query: Tensor, key: Tensor, value: Tensor, report: Report | None = None, **options: Any) -> Tensor:
    mask = options.pop("attn_mask", None)
    args = (query, key, value, mask, tuple(options.items()))
    function = _compiled_for(_sdpa, *args)
    out = function(*args)
    if report is not None:
        report["kernel"] = function.kernel or "math"
    return out


def _by_hand(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, divisor: float, is_bshd: Any) -> Tensor:
    """Computes attention by hand, as models do. BSHD tensors are permuted here, where the pattern matcher sees it."""
    query = query.permute(0, 2, 1, 3) if is_bshd[0] else query
    key = key.permute(0, 2, 3, 1) if is_bshd[1] else key.transpose(-2, -1)
    value = value.permute(0, 2, 1, 3) if is_bshd[2] else value
    scores = torch.matmul(query, key) / divisor
    return torch.matmul((scores if mask is None else scores + mask).softmax(dim=-1), value)


def inductor_fused(query: Tensor, key: Tensor, value: Tensor, report: Report | None = None, **options: Any) -> Tensor:
    scale = options.get("scale")
    if scale == 0:
        raise NotImplementedError("hand-written attention divides by the inverse of the scale")
    tensors = (query, key, value)
    is_bshd = tuple(not each.is_contiguous() and each.transpose(1, 2).is_contiguous() for each in tensors)
    stored = (each.transpose(1, 2) if bshd else each for each, bshd in zip(tensors, is_bshd, strict=True))
    args = (*stored, options.get("attn_mask"), query.shape[-1] ** 0.5 if scale is None else 1 / scale, is_bshd)
    function = _compiled_for(_by_hand, *args)
    out = function(*args)
    if function.kernel is None:
        raise NotImplementedError("Inductor did not rewrite it into a fused SDPA kernel")
    if report is not None:
        report["kernel"] = function.kernel
    return out


def _flex(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, slopes: Tensor | None, settings: Any, blocks: Any
) -> Any:
    scale, softcap, enable_gqa, return_lse = settings

    def modified(score: Tensor, item: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        score = softcap * torch.tanh(score / softcap) if softcap else score
        score = score if slopes is None else score - slopes[head] * (row - column).abs()
        return score if bias is None else score + bias[item, head, row, column]

    return flex_attention(query, key, value, modified, blocks, scale, enable_gqa, return_lse)


def _visible(shape: Sequence[int], device: torch.device, options: dict[str, Any]) -> Tensor:
    length = torch.tensor(options.get("lengths", [shape[3]]), device=device).view(-1, 1, 1, 1)
    offset = length - shape[2] if options.get("offset") == "end" else int(options.get("offset", 0))
    key = torch.arange(shape[3], device=device)
    ahead = key - torch.arange(shape[2], device=device)[:, None] - offset
    left, right = (math.inf if size < 0 else size for size in options.get("window_size", (-1, -1)))
    visible: Tensor = (key < length) & (ahead >= -left) & (ahead <= (0 if options.get("is_causal") else right))
    return visible


def flex(query: Tensor, key: Tensor, value: Tensor, *, compiling: bool = True, **options: Any) -> Any:
    """Calls flex_attention with the visible keys as a tensor, so that all patterns of one shape share a kernel."""
    shape = (len(query), query.shape[1], query.shape[2], key.shape[2])
    attn_mask, sinks, return_lse = options.get("attn_mask"), options.get("sinks"), options.get("return_lse", False)
    visible, bias = _visible(shape, query.device, options), None
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        visible = visible & attn_mask
    elif attn_mask is not None:
        bias = attn_mask.expand(shape)
    visible = visible.expand(shape).clone(memory_format=torch.contiguous_format)
    blocks = create_block_mask(lambda b, h, row, column: visible[b, h, row, column], *shape, device=str(query.device))
    needs_lse = return_lse or sinks is not None
    settings = (options.get("scale"), options.get("softcap", 0.0), options.get("enable_gqa", False), needs_lse)
    args = (query, key, value, bias, options.get("alibi_slopes"), settings)
    # Even uncompiled, flex_attention has Dynamo trace each new shape, and fails at the recompile limit.
    limits = torch._dynamo.config.patch(cache_size_limit=2**16, accumulated_cache_size_limit=2**16)
    with warnings.catch_warnings(), limits:
        warnings.simplefilter("ignore")  # flex_attention warns when it is not compiled.
        returned: Any = (_compiled_for(_flex, *args) if compiling else _flex)(*args, blocks)
    if not needs_lse:
        return returned
    out, lse = returned
    if sinks is not None:  # flex_attention has no sinks, so models rescale its output by its log-sum-exp.
        with_sinks = torch.logaddexp(lse, sinks[:, None].to(lse))
        out, lse = (out * (lse - with_sinks).exp()[..., None]).to(out.dtype), with_sinks
    return (out, lse.float()) if return_lse else out


flex_eager = functools.partial(flex, compiling=False)
