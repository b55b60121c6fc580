"""Runs attention under torch.compile. Dynamo falls back silently, so each call proves that compiled code ran."""

import functools
import re
import types
import warnings
from collections.abc import Callable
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

    def __init__(self, function: Any, mode: str) -> None:
        copy = types.FunctionType(function.__code__.replace(), function.__globals__, argdefs=function.__defaults__)
        self._function = torch.compile(copy, backend=self._inductor, fullgraph=True, dynamic=mode == "dynamic")
        self._settings = {"max_autotune": True} if mode == "autotune" else None
        self._runs = 0
        self._refusal: str | None = None
        self.kernel: str | None = None  # This names the fused SDPA kernel in the compiled code, if it has one.

    def _inductor(self, graph: Any, examples: Any) -> Callable[..., Any]:
        compiled: Any = torch._inductor.compile_fx.compile_fx(graph, examples, config_patches=self._settings)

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
def _cached(function: Any, mode: str, metadata: object) -> _Compiled:
    return _Compiled(function, mode)


def _compiled_for(function: Any, options: dict[str, Any], *args: Any) -> _Compiled:
    """With dynamic shapes, calls of all sizes share the compiled code."""
    mode = options.get("compile_mode", "static")

    def metadata(arg: Any) -> object:
        if not torch.is_tensor(arg):
            return arg
        return (arg.dtype, arg.device, arg.requires_grad, *(() if mode == "dynamic" else (arg.shape, arg.stride())))

    return _cached(function, mode, tuple(map(metadata, args)))


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Any) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, **dict(options))


def compiled(query: Tensor, key: Tensor, value: Tensor, report: Report | None = None, **options: Any) -> Tensor:
    others = tuple(each for each in options.items() if each[0] not in ("attn_mask", "compile_mode"))
    args = (query, key, value, options.get("attn_mask"), others)
    function = _compiled_for(_sdpa, options, *args)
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
    function = _compiled_for(_by_hand, options, *args)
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


def _mask_mod(q_len: int, kv_len: int, device: torch.device, options: dict[str, Any]) -> Callable[..., Tensor]:
    """Returns a function of the indices that tells which keys the position of a query lets it see."""
    lengths = torch.tensor(options["lengths"], device=device) if "lengths" in options else None
    offset, (left, right) = options.get("offset", 0), options.get("window_size", (-1, -1))
    right = 0 if options.get("is_causal") else right
    is_at_the_end, offset = offset == "end", -q_len if offset == "end" else int(offset)

    def visible(item: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        length = kv_len if lengths is None else lengths[item]
        ahead, seen = column - row - offset - (length if is_at_the_end else 0), column < length
        seen = seen if left < 0 else seen & (ahead >= -left)
        return seen if right < 0 else seen & (ahead <= right)

    return visible


@functools.lru_cache(maxsize=16)
def _indexed_block_mask(q_len: int, kv_len: int, device: torch.device, pattern: Any) -> Any:
    """As in a model, one BlockMask serves all heads and calls, and all batch items unless their lengths differ."""
    options = dict(pattern)
    batch = len(options["lengths"]) if "lengths" in options else None
    return create_block_mask(_mask_mod(q_len, kv_len, device, options), batch, None, q_len, kv_len, device=str(device))


def _block_mask(shape: tuple[int, ...], mask: Tensor | None, device: torch.device, options: dict[str, Any]) -> Any:
    """By default the visible keys are a tensor of the scores' shape, so that all patterns share a compiled kernel."""
    kind, (q_len, kv_len) = options.get("block_mask", "full"), shape[2:]
    if kind == "indexed":
        if mask is not None:
            raise NotImplementedError("a mask tensor is no function of the indices")
        pattern = [each for each in options.items() if each[0] in ("offset", "window_size", "is_causal")]
        if "lengths" in options:
            pattern.append(("lengths", tuple(options["lengths"])))
        return _indexed_block_mask(q_len, kv_len, device, tuple(pattern))
    item, row, column = (torch.arange(shape[dim], device=device) for dim in (0, 2, 3))
    visible = _mask_mod(q_len, kv_len, device, options)(item.view(-1, 1, 1, 1), None, row[:, None], column)
    visible = visible if mask is None else visible & mask
    batch, heads = (1, 1, 1, *visible.shape)[-4:-2] if kind == "broadcast" else shape[:2]
    visible = visible.expand(batch, heads, q_len, kv_len).clone(memory_format=torch.contiguous_format)

    def looked_up(item: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return visible[item if batch > 1 else 0, head if heads > 1 else 0, row, column]

    return create_block_mask(looked_up, batch, heads, q_len, kv_len, device=str(device))


def flex(query: Tensor, key: Tensor, value: Tensor, *, compiling: bool = True, **options: Any) -> Any:
    shape = (len(query), query.shape[1], query.shape[2], key.shape[2])
    attn_mask, sinks, return_lse = options.get("attn_mask"), options.get("sinks"), options.get("return_lse", False)
    bias = None if attn_mask is None or attn_mask.dtype == torch.bool else attn_mask.expand(shape)
    blocks = _block_mask(shape, attn_mask if bias is None else None, query.device, options)
    needs_lse = return_lse or sinks is not None
    settings = (options.get("scale"), options.get("softcap", 0.0), options.get("enable_gqa", False), needs_lse)
    args = (query, key, value, bias, options.get("alibi_slopes"), settings)
    # Even uncompiled, flex_attention has Dynamo trace each new shape, and fails at the recompile limit.
    limits = torch._dynamo.config.patch(cache_size_limit=2**16, accumulated_cache_size_limit=2**16)
    with warnings.catch_warnings(), limits:
        warnings.simplefilter("ignore")  # flex_attention warns when it is not compiled.
        returned: Any = (_compiled_for(_flex, options, *args) if compiling else _flex)(*args, blocks)
    if not needs_lse:
        return returned
    out, lse = returned
    if sinks is not None:  # flex_attention has no sinks, so models rescale its output by its log-sum-exp.
        with_sinks = torch.logaddexp(lse, sinks[:, None].to(lse))
        out, lse = (out * (lse - with_sinks).exp()[..., None]).to(out.dtype), with_sinks
    return (out, lse.float()) if return_lse else out


flex_eager = functools.partial(flex, compiling=False)
