"""Runs any model in a higher precision, without changing it.

Converting the weights would not do. Models cast to fixed dtypes, and their random numbers depend on the dtype.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from sdpa_harness.backends.torch_kernels import ModeWithoutDynamo
from sdpa_harness.devices import is_out_of_memory


@contextlib.contextmanager
def higher_precision(low: torch.dtype, high: torch.dtype, constants: set[int]) -> Iterator[None]:
    """Computes every operator in `high`, whichever dtype its tensors have or it asks for. `low` is the model's own.

    `constants` gains a checksum of each narrower tensor that is read, whose rounding no precision can undo.
    """
    engine = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        with _WidenMixedArguments(high):  # The mode has ended for a backward, in which a checkpoint runs its forward.
            return engine(*args, **kwargs)

    with mock.patch.object(torch.autograd, "_engine_run_backward", run_backward):  # noqa: SIM117
        with _WidenOperators(low, high, constants), _WidenMixedArguments(high):
            yield


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class _WidenMixedArguments(TorchFunctionMode):
    """Functions such as conv2d refuse a weight of another dtype before they reach an operator."""

    def __init__(self, high: torch.dtype) -> None:
        super().__init__()
        self._widen = functools.partial(_widened, high)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        needs_the_tensors_themselves = name.endswith("_") or name in ("backward", "grad") or "out" in kwargs
        if len(_float_dtypes(args, kwargs)) > 1 and not needs_the_tensors_themselves:
            args, kwargs = tree_map(self._widen, (args, kwargs))
        return func(*args, **kwargs)


class _WidenOperators(ModeWithoutDynamo):
    def __init__(self, low: torch.dtype, high: torch.dtype, constants: set[int]) -> None:
        super().__init__()
        self._low, self._high, self._widen = low, high, functools.partial(_widened, high)
        self._constants, self._seen = constants, set[StorageWeakRef]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._run_widened(func, args, kwargs or {})
        except RuntimeError as error:
            if is_out_of_memory(error) or func._schema.is_mutable:
                raise
        # The operator lacks the higher precision, as the grouped product of a mixture of experts lacks float64.
        args, kwargs = tree_map(self._narrowed, (args, kwargs or {}))
        self._note_constants(args, kwargs)
        return tree_map(self._widen, func(*args, **kwargs))

    def _run_widened(self, func: Any, args: Any, kwargs: Any) -> Any:
        is_view = func.is_view and func.overloadpacket is not torch.ops.aten.to
        # Autograd insists that a gradient ends up in the dtype of its weight.
        if is_view or (is_in_backward() and not torch.is_grad_enabled() and len(_float_dtypes(args, kwargs)) <= 1):
            return func(*args, **kwargs)
        self._note_constants(args, kwargs)
        if func._schema.is_mutable:
            # The tensor that is written keeps its dtype, and operators such as index_copy_ need the others to match.
            if func.overloadpacket.__name__.endswith("_") and isinstance(args[0], Tensor) and _is_float(args[0]):
                args = (args[0], *tree_map(functools.partial(_as_dtype, args[0].dtype), args[1:]))
            return func(*args, **kwargs)
        # Random numbers are drawn in the model's own dtype, so that they are the same numbers.
        is_random = torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.__name__
        args, kwargs = tree_map(self._narrowed if is_random else self._widen, (args, kwargs))
        return tree_map(self._widen, func(*args, **kwargs))

    def _note_constants(self, *arguments: Any) -> None:
        """A sum of bytes is the same for every copy and every view of a weight."""
        for tensor in tree_leaves(arguments):
            is_constant = (
                isinstance(tensor, Tensor) and _is_narrower(self._high, tensor) and torch._C._has_storage(tensor)
            )
            if is_constant and (storage := StorageWeakRef(tensor.untyped_storage())) not in self._seen:
                self._seen.add(storage)
                memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
                self._constants.add(int(memory.sum()))

    def _narrowed(self, value: Any) -> Any:
        return _as_dtype(self._low, value) if _dtype_of(value) is self._high else value


def _dtype_of(value: Any) -> Any:
    return value.dtype if isinstance(value, Tensor) else value


def _is_float(value: Any) -> bool:
    return isinstance(dtype := _dtype_of(value), torch.dtype) and dtype.is_floating_point


def _float_dtypes(*values: Any) -> set[torch.dtype]:
    return {each.dtype for each in tree_leaves(values) if isinstance(each, Tensor) and _is_float(each)}


def _as_dtype(dtype: torch.dtype, value: Any) -> Any:
    """Converts a float tensor, replaces a float dtype, and returns anything else as it is."""
    if not _is_float(value):
        return value
    return value.to(dtype) if isinstance(value, Tensor) else dtype


def _is_narrower(high: torch.dtype, value: Any) -> bool:
    return _is_float(value) and bool(_dtype_of(value).itemsize < high.itemsize)


def _widened(high: torch.dtype, value: Any) -> Any:
    return _as_dtype(high, value) if _is_narrower(high, value) else value
