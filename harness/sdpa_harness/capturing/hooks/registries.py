"""Restates a call of a transformers or diffusers attention function as an SDPA call, or raises CaseError.

Hears the entries of transformers' and diffusers' registries that bring a kernel of their own.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sdpa_cases import CaseError
from sdpa_harness.backends.families.registries import documented_kernel
from sdpa_harness.capturing.describe import causal_as_mask, showing_only
from sdpa_harness.capturing.hooks import common, compiler
from sdpa_harness.capturing.intercept import Call, disable_dynamo
from sdpa_harness.capturing.recorder import Sighting
from sdpa_harness.oracle.conventions import Conventions

Entry = Callable[..., Any]
Arguments = dict[str, Any]

_TENSORS = ("query", "key", "value")
_UNDERSTOOD = {
    *("attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa", "dropout", "scaling", "sliding_window", "softcap"),
    *("module", *_TENSORS, "attention_mask", "position_ids", "cache_position", "use_cache"),
}
# These change the result even where they reach an entry through its **kwargs.
_NOT_EXPRESSED = ("s_aux", "position_bias", "head_mask", "cache", "cu_seq_lens_q")


@dataclass(frozen=True)
class Restated:
    call: Call
    arguments: Callable[[Call], tuple[Sequence[Any], Arguments]]  # It gives the entry's arguments for another Q, K, V.
    complete: Callable[[Call], Call] = lambda call: call


def _require_understood(function: Entry, tensors: Sequence[Any], given: Arguments) -> None:
    if not all(isinstance(each, Tensor) and common.is_plain(each) and each.dim() == 4 for each in tensors):
        raise CaseError("its Q, K and V are not plain 4-D tensors")
    named = {*inspect.signature(function).parameters, *_NOT_EXPRESSED} - _UNDERSTOOD
    if unknown := [name for name, each in given.items() if name in named and each is not None and each is not False]:
        raise CaseError(f"it has the argument {unknown[0]}")


def of_diffusers(function: Entry, args: Sequence[Any], given: Arguments) -> Restated:
    _require_understood(function, list(map(given.get, _TENSORS)), given)
    (q, k, v), mask = (given[name].transpose(1, 2) for name in _TENSORS), given.get("attn_mask")
    if mask is not None and mask.dim() != 4 and mask.shape != (len(q), k.shape[2]):
        raise CaseError("its mask is neither 4-D nor of the shape (batch, keys)")
    options = {name: given.get(name) for name in ("dropout_p", "is_causal", "scale")}
    mask = None if mask is None else (mask if mask.dim() == 4 else mask[:, None, None]).detach()

    def arguments(call: Call) -> tuple[Sequence[Any], Arguments]:
        tensors = (each.transpose(1, 2) for each in (call.q, call.k, call.v))
        return args, given | dict(zip(_TENSORS, tensors, strict=True))

    return Restated(Call.of(q, k, v, attn_mask=mask, enable_gqa=q.shape[1] != k.shape[1], **options), arguments)


def of_transformers(function: Entry, args: Sequence[Any], given: Arguments) -> Restated:
    """In compiled code, the layer's `is_causal` stands in the layer's place."""
    if not 4 <= len(args) <= 5:
        raise CaseError("it is not called with a module, Q, K and V")
    _require_understood(function, args[1:4], given)
    (layer, q, k, v), mask = args[:4], args[4] if args[4:] else given.get("attention_mask")
    options = {"dropout_p": given.get("dropout"), "scale": given.get("scaling"), "softcap": given.get("softcap")}
    is_causal = layer if isinstance(layer, bool) else getattr(layer, "is_causal", True)
    return Restated(
        Call.of(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options),
        lambda call: ((layer, call.q, call.k, call.v, *args[4:]), given),
        functools.partial(_with_transformers_mask, is_causal, mask, given),
    )


def _with_transformers_mask(layer_is_causal: bool, mask: Any, given: Arguments, call: Call) -> Call:
    """A 4-D mask says all. Otherwise the entry itself applies causality, the window and a mask of padding tokens."""
    rows, keys = call.q.shape[2], call.k.shape[2]
    if isinstance(mask, Tensor) and mask.dim() == 4:
        return call.holding(mask=mask.detach()[..., :keys])
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != (len(call.q), keys)):
        raise CaseError("its mask is neither 4-D nor of the shape (batch, keys)")
    positions = given.get("position_ids")
    if mask is None and positions is not None and (positions.diff() != 1).any():
        raise CaseError("its position_ids may mark packed sequences")
    is_causal = layer_is_causal if given.get("is_causal") is None else given["is_causal"]
    if is_causal and rows > 1:
        if mask is None and rows != keys:  # After a cache it aligns at the end, and in a static cache at the start.
            raise CaseError("it does not say where its queries lie among the keys")
        call = replace(call, options=call.options | {"is_causal": True})
        call = call if rows == keys else causal_as_mask(call, keys - rows)
    if (window := given.get("sliding_window")) and window < keys:
        key = torch.arange(keys, device=call.q.device)
        call = showing_only(call, (key - key[keys - rows :, None]).abs() < window)
    if mask is not None:
        tokens = mask.bool()[:, None, None]
        call = showing_only(
            call, tokens & tokens.mT[:, :, -rows:] if rows == keys or (is_causal and rows > 1) else tokens
        )
    return call


_RESTATED = {"transformers": of_transformers, "diffusers": of_diffusers}


def install(stack: ExitStack) -> None:
    def in_transformers(module: Any) -> None:
        if hasattr(module, "AttentionInterface"):
            _wrap_table(stack, "transformers", module.AttentionInterface, "_global_mapping")
            _wrap_table(stack, "transformers", module.ALL_ATTENTION_FUNCTIONS, "_local_mapping")

    def in_diffusers(module: Any) -> None:
        _wrap_table(stack, "diffusers", module._AttentionBackendRegistry, "_backends")

    common.when_imported(stack, "transformers.modeling_utils", in_transformers)
    common.when_imported(stack, "diffusers.models.attention_dispatch", in_diffusers)


def _wrap_table(stack: ExitStack, library: str, owner: Any, attribute: str) -> None:
    original = getattr(owner, attribute)

    class Table(dict[Any, Entry]):
        """It also wraps the entries that are registered later, and leaves them in the library's own table."""

        def __setitem__(self, name: Any, function: Entry) -> None:
            original[name] = function
            super().__setitem__(name, _wrapped(library, getattr(name, "value", name), function))

        def update(self, entries: Any = (), /, **more: Any) -> None:
            for name, function in dict(entries, **more).items():
                self[name] = function

    table = Table()
    table.update(original)
    common.replace(stack, owner, attribute, table)
    stack.callback(lambda: [original.pop(name) for name in original.keys() - table.keys()])


def _wrapped(library: str, entry: str, function: Entry) -> Entry:
    documented = documented_kernel(library, entry)
    if (documented.sdpa or documented.label) and getattr(function, "__module__", "").startswith(f"{library}."):
        return function  # It calls torch, where other listeners hear it.
    conventions = documented.support.conventions
    if documented.sdpa or documented.label or not documented.what:
        conventions = replace(conventions, unfused=True, empty_rows="undefined")
    listener = _Listener(f"{library}-{entry}", function, _RESTATED[library], conventions, documented.why_unjudged)
    _listeners.append(listener)
    number = len(_listeners) - 1

    @functools.wraps(function)
    def heard(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return function(*args, **kwargs) if common.thread.is_deaf else listener.eager(args, kwargs)
        _entering()
        result = function(*args, **kwargs)
        # A graph can hold tensors and constants, so other arguments are reduced to what is read of them.
        plain = [_plain(each) for each in args], {name: _plain(each) for name, each in kwargs.items()}
        out = _tapped(number, result[0] if isinstance(result, tuple) else result, *plain)
        return (out, *result[1:]) if isinstance(result, tuple) else out

    return heard


def _plain(argument: Any) -> Any:
    if isinstance(argument, torch.nn.Module):
        return getattr(argument, "is_causal", True)
    return argument if argument is None or isinstance(argument, Tensor | int | float | str) else "an object"


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _entering() -> None:
    common.thread.met_torch = False


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _tapped(number: int, out: Tensor, args: Sequence[Any], given: Arguments) -> Tensor:
    if not common.thread.met_torch:
        compiler.report(_listeners[number].name, _listeners[number].compiled, out, args, given)
    return out


@dataclass
class _Listener:
    name: str
    function: Entry
    restate: Callable[[Entry, Sequence[Any], Arguments], Restated]
    conventions: Conventions
    why_unjudged: str | None
    calls_torch: bool = False  # The last call reached torch's attention, where other listeners heard it.

    @disable_dynamo
    def eager(self, args: Sequence[Any], given: Arguments) -> Any:
        try:
            if self.calls_torch:
                raise CaseError("its entry calls torch only at times")
            restated = self._restated(args, given)
        except CaseError as error:
            result = self._call(args, given)
            if not self.calls_torch:
                common.count(self.name, str(error))
            return result
        results = []

        def run(call: Call) -> Tensor:
            results.append(self._call(*restated.arguments(call)))
            if self.calls_torch:
                raise common.NotTaken
            return _output(results[0])

        def again(call: Call) -> Tensor:
            args, given = restated.arguments(call)
            return _output(self.function(*args, **given))

        with contextlib.suppress(common.NotTaken):
            sighting = Sighting(restated.call, self.name, "", self.conventions, restated.complete, again)
            common.attend(sighting, run, fused=True)
        return results[0]

    def compiled(self, path: str | None, out: Tensor, args: Sequence[Any], given: Arguments) -> None:
        try:
            with common.quietly():
                restated = self._restated(args, given)
        except CaseError as error:
            common.count(self.name, str(error), path)
        else:
            conventions = replace(self.conventions, unrounded_inputs=True)
            sighting = Sighting(restated.call, self.name, "", conventions, restated.complete, path=path)
            common.see(sighting).forward(_output(out))

    def _restated(self, args: Sequence[Any], given: Arguments) -> Restated:
        if self.why_unjudged:
            raise CaseError(self.why_unjudged)
        return self.restate(self.function, args, given)

    def _call(self, args: Sequence[Any], given: Arguments) -> Any:
        before = common.thread.heard
        result = self.function(*args, **given)
        self.calls_torch = common.thread.heard > before
        return result


def _output(result: Any) -> Tensor:
    out: Tensor = result[0] if isinstance(result, tuple) else result
    return out.transpose(1, 2)


_listeners: list[_Listener] = []
