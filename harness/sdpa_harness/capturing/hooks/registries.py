"""Hooks the entries (attention functions) in transformers' and diffusers' registries that have their own kernel.

Each call of such an entry is restated as an SDPA call. If no SDPA call is equivalent, CaseError gives the reason.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sdpa_cases import CaseError
from sdpa_harness.backends import Declined
from sdpa_harness.capturing import dispatch, hooks
from sdpa_harness.capturing.hooks import compiler
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.capturing.recorder import ObservedCall
from sdpa_harness.libraries.registries import documented_kernel
from sdpa_harness.oracle.conventions import Conventions

Entry = Callable[..., Any]

_QKV = ("query", "key", "value")
_UNDERSTOOD = {
    *("attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa", "dropout", "scaling", "sliding_window", "softcap"),
    *("module", *_QKV, "attention_mask", "position_ids", "cache_position", "use_cache"),
}
# These arguments change the result even where they reach an entry through its **kwargs.
_UNSUPPORTED = ("s_aux", "position_bias", "head_mask", "cache", "cu_seq_lens_q")

_entries: list["_HookedEntry"] = []  # A compiled graph can hold only the index of an entry.


def install(stack: ExitStack) -> None:
    def in_transformers(stack: ExitStack, module: Any) -> None:
        if hasattr(module, "AttentionInterface"):
            _wrap_table(stack, "transformers", module.AttentionInterface, "_global_mapping")
            _wrap_table(stack, "transformers", module.ALL_ATTENTION_FUNCTIONS, "_local_mapping")

    def in_diffusers(stack: ExitStack, module: Any) -> None:
        _wrap_table(stack, "diffusers", module._AttentionBackendRegistry, "_backends")

    def in_dynamo(stack: ExitStack, _dynamo: Any) -> None:
        torch.compiler.allow_in_graph([_before_traced_entry, _after_traced_entry])
        dispatch.patch(stack, _HookedEntry, "run_eagerly", torch.compiler.disable(_HookedEntry.run_eagerly))

    hooks.when_imported(stack, "torch._dynamo", in_dynamo)
    hooks.when_imported(stack, "transformers.modeling_utils", in_transformers)
    hooks.when_imported(stack, "diffusers.models.attention_dispatch", in_diffusers)


def _wrap_table(stack: ExitStack, library: str, owner: Any, attribute: str) -> None:
    original = getattr(owner, attribute)

    class Table(dict[Any, Entry]):
        """Wraps each entry as it is registered, and also stores it, unwrapped, in the library's own table."""

        def __setitem__(self, name: Any, function: Entry) -> None:
            original[name] = function
            super().__setitem__(name, _wrap_entry(library, getattr(name, "value", name), function))

        update = MutableMapping.update  # dict.update would bypass __setitem__.

    table = Table()
    table.update(original)
    dispatch.patch(stack, owner, attribute, table)

    @stack.callback
    def remove_deleted_entries() -> None:
        for name in original.keys() - table.keys():  # The program has deleted these from our table.
            original.pop(name)


def _wrap_entry(library: str, name: str, function: Entry) -> Entry:
    documented = documented_kernel(library, name)
    if (documented.sdpa or documented.label) and getattr(function, "__module__", "").startswith(f"{library}."):
        return function  # This entry calls torch's attention, where the other hooks see the call.
    conventions = documented.support.conventions
    if documented.sdpa or documented.label or not documented.what:  # The user's own function may be any attention.
        conventions = replace(conventions, unfused=True, empty_rows="undefined")
    index = len(_entries)
    entry = _HookedEntry(library, f"{library}-{name}", function, conventions, documented.why_uncheckable)
    _entries.append(entry)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return function(*args, **kwargs) if hooks.thread.is_unrecorded else entry.run_eagerly(args, kwargs)
        _before_traced_entry()
        result = function(*args, **kwargs)
        traced = [_traceable(each) for each in args], {name: _traceable(each) for name, each in kwargs.items()}
        out = _after_traced_entry(index, result[0] if isinstance(result, tuple) else result, *traced)
        return (out, *result[1:]) if isinstance(result, tuple) else out

    return wrapper


def _traceable(argument: Any) -> Any:
    """A graph can hold only tensors and constants, so any other argument is reduced to what we read of it."""
    if isinstance(argument, torch.nn.Module):
        return getattr(argument, "is_causal", True)
    return argument if argument is None or isinstance(argument, Tensor | int | float | str) else "an object"


def _before_traced_entry() -> None:
    hooks.thread.reached_torch = False


def _after_traced_entry(index: int, out: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    def add_callback(_run: Entry) -> None:
        compiler.call_at_run_time(_entries[index].kernel, _entries[index].record_compiled, out, args, kwargs)

    if not hooks.thread.reached_torch:
        hooks.harmless(_entries[index].kernel, add_callback, lambda: None)
    return out


@dataclass
class _HookedEntry:
    library: str
    kernel: str
    function: Entry
    conventions: Conventions
    why_uncheckable: str | None
    calls_torch: bool = False  # The last call reached torch's attention, where another hook reported it.

    def run_eagerly(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return hooks.harmless(self.kernel, self._on_call, self._call, *args, **kwargs)

    def _on_call(self, run_entry: Entry, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if self.calls_torch:
                raise CaseError("its entry calls torch only at times")
            observed = self._restate(args, kwargs)
        except CaseError as error:
            result = run_entry(*args, **kwargs)
            if not self.calls_torch:
                hooks.skip(self.kernel, str(error))
            return result
        results = []

        def call_with_qkv(function: Entry, call: Call) -> Any:
            if self.library == "transformers":
                return function(args[0], call.q, call.k, call.v, *args[4:], **kwargs)
            qkv = (each.transpose(1, 2) for each in (call.q, call.k, call.v))
            return function(*args, **kwargs | dict(zip(_QKV, qkv, strict=True)))

        def run(call: Call) -> Tensor:
            results.append(call_with_qkv(run_entry, call))
            if self.calls_torch:
                raise Declined("another hook has reported the call")
            return _sdpa_output(results[0])

        observed = replace(observed, rerun=lambda call: _sdpa_output(call_with_qkv(self.function, call)))
        with contextlib.suppress(Declined):
            hooks.record_and_run(observed, run, fused=None)
        return results[0]

    def record_compiled(self, path: str | None, out: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        try:
            with hooks.hidden_from_program():
                observed = self._restate(args, kwargs)
        except CaseError as error:
            hooks.skip(self.kernel, str(error), path)
            return
        conventions = replace(self.conventions, unrounded_inputs=True)
        hooks.record(replace(observed, conventions=conventions, module_path=path), _sdpa_output(out))

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        before = hooks.thread.reported_calls
        result = self.function(*args, **kwargs)
        self.calls_torch = hooks.thread.reported_calls > before
        return result

    def _restate(self, args: Sequence[Any], kwargs: dict[str, Any]) -> ObservedCall:
        if self.why_uncheckable:
            raise CaseError(self.why_uncheckable)
        if self.library == "transformers" and not 4 <= len(args) <= 5:
            raise CaseError("it is not called with a module, Q, K and V")
        qkv = args[1:4] if self.library == "transformers" else [kwargs.get(name) for name in _QKV]
        if not all(isinstance(each, Tensor) and hooks.is_plain(each) and each.dim() == 4 for each in qkv):
            raise CaseError("its Q, K and V are not plain 4-D tensors")
        unsupported = {*inspect.signature(self.function).parameters, *_UNSUPPORTED} - _UNDERSTOOD
        for name, value in kwargs.items():
            if name in unsupported and value is not None and value is not False:
                raise CaseError(f"it has the argument {name}")
        if self.library == "diffusers":
            return ObservedCall(_diffusers_call(kwargs), self.kernel, self.conventions)
        layer, q, k, v = args[:4]
        mask = args[4] if len(args) == 5 else kwargs.get("attention_mask")
        options = {"dropout_p": kwargs.get("dropout"), "scale": kwargs.get("scaling"), "softcap": kwargs.get("softcap")}
        call = Call.of(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options)
        is_causal = layer if isinstance(layer, bool) else getattr(layer, "is_causal", True)  # See `_traceable`.
        add_mask = functools.partial(_with_transformers_mask, is_causal, mask, kwargs)
        return ObservedCall(call, self.kernel, self.conventions, add_mask)


def _sdpa_output(result: Any) -> Tensor:
    out: Tensor = result[0] if isinstance(result, tuple) else result
    return out.transpose(1, 2)


def _diffusers_call(kwargs: dict[str, Any]) -> Call:
    q, k, v = (kwargs[name].transpose(1, 2) for name in _QKV)
    options = {name: kwargs.get(name) for name in ("dropout_p", "is_causal", "scale")}
    if (mask := kwargs.get("attn_mask")) is not None:
        if mask.dim() != 4 and mask.shape != (len(q), k.shape[2]):
            raise CaseError("its mask is neither 4-D nor of the shape (batch, keys)")
        mask = (mask if mask.dim() == 4 else mask[:, None, None]).detach()
    return Call.of(q, k, v, attn_mask=mask, enable_gqa=q.shape[1] != k.shape[1], **options)


def _with_transformers_mask(layer_is_causal: bool, mask: Any, kwargs: dict[str, Any], call: Call) -> Call:
    """A 4-D mask is complete. Otherwise the entry itself applies causality, the window and a mask of padding tokens."""
    rows, keys = call.q.shape[2], call.k.shape[2]
    if isinstance(mask, Tensor) and mask.dim() == 4:
        return call.with_tensors(mask=mask.detach()[..., :keys])
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != (len(call.q), keys)):
        raise CaseError("its mask is neither 4-D nor of the shape (batch, keys)")
    positions = kwargs.get("position_ids")
    if mask is None and positions is not None and (positions.diff() != 1).any():
        raise CaseError("its position_ids may mark packed sequences")
    is_causal = rows > 1 and (layer_is_causal if kwargs.get("is_causal") is None else kwargs["is_causal"])
    if is_causal and rows == keys:
        call = replace(call, options=call.options | {"is_causal": True})
    elif is_causal:
        if mask is None:  # Queries align with the last keys in a growing cache, but the first in a static cache.
            raise CaseError("it does not say where its queries lie among the keys")
        call = call.with_causal_mask(keys - rows)
    if (window := kwargs.get("sliding_window")) and not isinstance(window, int):
        raise CaseError("its sliding_window is not one length")
    if window and window < keys:
        key = torch.arange(keys, device=call.q.device)
        call = call.masked((key - key[keys - rows :, None]).abs() < window)
    if mask is not None:
        tokens = mask.bool()[:, None, None]
        call = call.masked(tokens & tokens.mT[:, :, -rows:] if rows == keys or is_causal else tokens)
    return call
