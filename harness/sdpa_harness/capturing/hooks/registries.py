"""Hears the entries of transformers' and diffusers' registries that bring a kernel of their own."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sdpa_cases import CaseError
from sdpa_harness.backends.families.registries import documented_kernel
from sdpa_harness.capturing.hooks import audience, compiler, hooks
from sdpa_harness.capturing.hooks.registry_calls import Arguments, Entry, Restated, of_diffusers, of_transformers
from sdpa_harness.capturing.intercept import Call, disable_dynamo
from sdpa_harness.capturing.sighting import Sighting
from sdpa_harness.oracle.conventions import Conventions

_RESTATED = {"transformers": of_transformers, "diffusers": of_diffusers}


def install(stack: ExitStack) -> None:
    def in_transformers(module: Any) -> None:
        if hasattr(module, "AttentionInterface"):
            _wrap_table(stack, "transformers", module.AttentionInterface, "_global_mapping")
            _wrap_table(stack, "transformers", module.ALL_ATTENTION_FUNCTIONS, "_local_mapping")

    def in_diffusers(module: Any) -> None:
        _wrap_table(stack, "diffusers", module._AttentionBackendRegistry, "_backends")

    hooks.when_imported(stack, "transformers.modeling_utils", in_transformers)
    hooks.when_imported(stack, "diffusers.models.attention_dispatch", in_diffusers)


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
    hooks.replace(stack, owner, attribute, table)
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
            return function(*args, **kwargs) if audience.thread.is_deaf else listener.eager(args, kwargs)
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
    audience.thread.met_torch = False


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _tapped(number: int, out: Tensor, args: Sequence[Any], given: Arguments) -> Tensor:
    if not audience.thread.met_torch:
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
                audience.count(self.name, str(error))
            return result
        results = []

        def run(call: Call) -> Tensor:
            results.append(self._call(*restated.arguments(call)))
            if self.calls_torch:
                raise audience.NotTaken
            return _output(results[0])

        def again(call: Call) -> Tensor:
            args, given = restated.arguments(call)
            return _output(self.function(*args, **given))

        with contextlib.suppress(audience.NotTaken):
            sighting = Sighting(restated.call, self.name, "", self.conventions, restated.complete, again)
            audience.attend(sighting, run, fused=True)
        return results[0]

    def compiled(self, path: str | None, out: Tensor, args: Sequence[Any], given: Arguments) -> None:
        try:
            with audience.quietly():
                restated = self._restated(args, given)
        except CaseError as error:
            audience.count(self.name, str(error), path)
        else:
            conventions = replace(self.conventions, unrounded_inputs=True)
            sighting = Sighting(restated.call, self.name, "", conventions, restated.complete, path=path)
            audience.see(sighting).forward(_output(out))

    def _restated(self, args: Sequence[Any], given: Arguments) -> Restated:
        if self.why_unjudged:
            raise CaseError(self.why_unjudged)
        return self.restate(self.function, args, given)

    def _call(self, args: Sequence[Any], given: Arguments) -> Any:
        before = audience.thread.heard
        result = self.function(*args, **given)
        self.calls_torch = audience.thread.heard > before
        return result


def _output(result: Any) -> Tensor:
    out: Tensor = result[0] if isinstance(result, tuple) else result
    return out.transpose(1, 2)


_listeners: list[_Listener] = []
