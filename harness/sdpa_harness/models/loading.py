"""Builds a model so that every run starts from the same state, and applies a user's patch to it."""

import contextlib
import copy
import inspect
import random
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import set_checkpoint_early_stop

from sdpa_cases import models, noise
from sdpa_cases.problem import Problem
from sdpa_harness.backends.loading import resolve_callable
from sdpa_harness.capturing.module_names import ModuleNames
from sdpa_harness.errors import UsageError, place_in_source
from sdpa_harness.models.isolation import compiling
from sdpa_harness.oracle.fingerprints import digest_of, sample_of
from sdpa_harness.targets import Target

_CHECKSUM_ELEMENTS = 1024  # So many elements of each weight tell whether it was drawn anew.
_RETURNS = "(model, inputs) or (model, inputs, run), where inputs is a tuple of arguments or a dict of keywords"


class Model:
    """A model with its inputs. `function(model, *args, **kwargs)` runs it, and any backward too."""

    source = ""  # A user's function is defined here.

    def __init__(self, model: Any, function: Callable[..., Any], args: Any = (), kwargs: Any = None) -> None:
        self._function, self._inputs, self.names = function, (tuple(args), dict(kwargs or {})), ModuleNames()
        self._use(model)
        tensors = [*self._parameters().values(), *_tensors_in(self._inputs)]
        digests = [digest_of(sample_of(each, _CHECKSUM_ELEMENTS)) for each in tensors if _has_plain_values(each)]
        self.checksum = zlib.crc32(repr(digests).encode())

    def _use(self, model: Any) -> None:
        """Names the model's layers and saves its state. A pipeline is no module, but holds some."""
        self.model = model
        members = [model] if isinstance(model, nn.Module) else getattr(model, "__dict__", {}).values()
        self._roots = [each for each in members if isinstance(each, nn.Module)]
        for root in self._roots:
            self.names.add(root)
        self._state = _SavedState([module for root in self._roots for module in root.modules()])

    def _parameters(self) -> dict[str, Tensor]:
        modules = (module for root in self._roots for module in root.modules())
        return {
            f"{self.names.of(module)}.{name}": parameter
            for module in modules
            for name, parameter in module.named_parameters(recurse=False)
        }

    def start(self) -> tuple[Callable[[], Any], dict[str, Tensor]]:
        """Undoes the last run. Returns the function that makes the next, and the tensors that may get gradients."""
        self._state.restore()
        leaves = self._parameters()
        # A copy keeps each tensor's strides. The model's own parts are shared, and so is what cannot be copied.
        shared = [*self._roots, *leaves.values(), *(each for each in _tensors_in(self._inputs) if not each.is_leaf)]
        args, kwargs = copy.deepcopy(self._inputs, {id(each): each for each in shared})
        leaves |= {f"input {at}": each for at, each in enumerate(_tensors_in((args, kwargs))) if each.is_leaf}
        for leaf in leaves.values():
            leaf.grad = None
        _seed()

        def run() -> Any:
            # A checkpoint would stop its recomputation by raising inside a kernel's call.
            with torch.enable_grad(), compiling(is_allowed=False), set_checkpoint_early_stop(False):
                return self._function(self.model, *args, **kwargs)

        return run, leaves

    @contextlib.contextmanager
    def patched(self, patch: Callable[[Any], Any]) -> Iterator[None]:
        """Applies a patch. It may last beyond the block, so the process must make no other check afterwards."""
        self._state.restore()
        _seed()
        with contextlib.ExitStack() as stack:
            returned = patch(self.model)
            if inspect.isgenerator(returned):
                raise TypeError("a patch that yields needs @contextlib.contextmanager")
            if isinstance(returned, contextlib.AbstractContextManager) and not isinstance(returned, nn.Module):
                returned = stack.enter_context(returned)
                is_model = self._is_like_the_model(returned)
            else:
                is_model = self._is_like_the_model(returned) or self._takes_the_inputs(returned)
            self._use(returned if is_model else self.model)
            yield

    def _is_like_the_model(self, returned: Any) -> bool:
        return isinstance(returned, nn.Module | type(self.model)) and not inspect.isroutine(returned)

    def _takes_the_inputs(self, returned: Any) -> bool:
        """Tells a function that stands for the model from one that the patch has replaced, or that undoes it."""
        args, kwargs = self._inputs
        with contextlib.suppress(TypeError, ValueError):
            signature = inspect.signature(returned)
            return bool(signature.parameters and signature.bind(*args, **kwargs))
        return False


class _SavedState:
    """Saves what a run may change in modules: their attributes, the lists and dicts among those, and their buffers."""

    def __init__(self, modules: list[nn.Module]) -> None:
        containers: list[Any] = [vars(module) for module in modules]
        containers += [each for module in modules for each in vars(module).values() if isinstance(each, dict | list)]
        self._containers = [(each, list(each.items() if isinstance(each, dict) else each)) for each in containers]
        members = (each for module in modules for each in (*vars(module).values(), *module.buffers(recurse=False)))
        self._tensors = [(each, each.detach().to("cpu", copy=True)) for each in members if _has_plain_values(each)]

    @torch.inference_mode()
    def restore(self) -> None:
        for container, items in self._containers:
            if isinstance(container, list):
                container[:] = items
            elif list(map(id, container.values())) != [id(value) for _, value in items]:  # Some dicts are frozen.
                container.clear()
                container.update(items)
        for tensor, saved in self._tensors:
            if tensor.shape == saved.shape and not torch.equal(tensor.cpu(), saved):
                tensor.copy_(saved)


def _has_plain_values(tensor: object) -> bool:
    if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
        return False
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def _tensors_in(inputs: object) -> list[Tensor]:
    return [each for each in tree_leaves(inputs) if isinstance(each, Tensor)]


def _seed() -> None:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    np.random.bit_generator.randbits = random.Random(0).getrandbits  # type: ignore[attr-defined]  # For default_rng().


def built_in_model(problem: Problem, device: torch.device) -> Model:
    runnable = models.build(problem, device)

    def run(model: nn.Module) -> Tensor:
        with torch.set_grad_enabled(bool(problem.grads)):
            out = runnable.forward(model)
        if problem.grads:
            out.backward(torch.from_numpy(noise.normal("grad_out", problem.seed, out.shape)).float().to(out))
        return out

    return Model(runnable.model, run)


def users_model(target: Target, device: torch.device) -> Model:
    _seed()  # The module may draw its weights on import.
    function = resolve_callable("model", target)
    _seed()
    returned = function(device)
    if not (isinstance(returned, tuple | list) and len(returned) in (2, 3)):
        raise UsageError(f"{target.name} must return {_RETURNS}; it returned {type(returned).__name__}")
    model, inputs, *own = returned
    if not isinstance(inputs, tuple | list | Mapping) or not callable(own[0] if own else model):
        kinds = ", ".join(type(each).__name__ for each in returned)
        raise UsageError(f"{target.name} must return {_RETURNS}; it returned ({kinds})")
    method = "__call__"
    if inspect.ismethod(model) and not own:  # A patch needs the model itself, and not its `generate`.
        method, model = model.__name__, model.__self__

    @torch.no_grad()
    def infer(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(model, method)(*args, **kwargs)

    run = own[0] if own else infer
    built = Model(model, run, kwargs=inputs) if isinstance(inputs, Mapping) else Model(model, run, inputs)
    if code := getattr(inspect.unwrap(function), "__code__", None):
        built.source = f"{place_in_source(code.co_filename, code.co_firstlineno)}, in {code.co_name}"
    return built
