"""Makes Triton's interpreter compute what its compiler would, so that GPU kernels run unedited on a CPU.

It patches the internals of Triton 3.3 to 3.9. Call `enable` before the first kernel is imported.
"""

import builtins
import copy
import ctypes
import functools
import inspect
import os
import traceback
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

launches = 0  # The interpreter has started this many kernels.
_checked_packages: set[str] = set()
_UNLIKE_NUMPY = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcp_rn": np.reciprocal,
    "div_rn": np.divide,
    "round": lambda x: np.trunc(x + np.copysign(np.float64(0.5), x)),
}


@functools.cache
def enable() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    _compute_in_bfloat16(interpreter, tl)
    _pass_floats_as_float32(interpreter, tl)
    _accept_what_the_compiler_does(interpreter, tl)
    _restore_block_pointers(interpreter, tl)
    _take_the_first_configuration()
    _watch_launches(interpreter)
    _skip_needless_work(interpreter)
    _interpret_earlier_functions()


def _compute_in_bfloat16(interpreter: Any, tl: Any) -> None:
    """Fixes bfloat16, which the interpreter stores as integers, computes on as integers, and converts by truncating.

    Each operation gets its operands in float32, and its result is rounded once.
    """
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    reductions = interpreter.ReduceScanOpInterface
    cast, atomic, reduce = builder.cast_impl, builder.create_atomic_rmw, reductions.apply

    def is_bf16(x: Any) -> bool:
        return isinstance(x, handle) and x.dtype.scalar.is_bf16()

    def widened(x: Any) -> Any:
        return handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if is_bf16(x) else x

    def cast_impl(self: Any, x: Any, dtype: Any) -> Any:
        if not dtype.scalar.is_bf16():
            return cast(self, widened(x), dtype)
        rounded = torch.from_numpy(np.array(widened(x).data, np.float32)).bfloat16()
        return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def in_float32(operation: Any) -> Any:
        def compute(self: Any, *operands: Any) -> Any:
            if not any(map(is_bf16, operands)):
                return operation(self, *operands)
            result = operation(self, *map(widened, operands))
            return result if result.data.dtype == bool else cast_impl(self, result, tl.bfloat16)

        return compute

    def create_atomic_rmw(self: Any, operation: Any, pointers: Any, value: Any, mask: Any, *order: Any) -> Any:
        if not (is_bf16(value) and operation.name == "FADD"):
            return atomic(self, operation, pointers, value, mask, *order)
        for index in zip(*np.nonzero(np.broadcast_to(mask.data, pointers.data.shape)), strict=True):
            place = (ctypes.c_uint16 * 1).from_address(int(pointers.data[index]))
            total = self.create_fadd(handle(np.array(place), tl.bfloat16), handle(value.data[index][None], tl.bfloat16))
            place[0] = total.data[0]
        return value

    def apply(self: Any, inputs: Any) -> Any:
        """fp16 is widened too, since NumPy would add it up one term after another, and a GPU does so in a tree."""
        if not isinstance(inputs, tuple) or not any(each.dtype.is_bf16() or each.dtype.is_fp16() for each in inputs):
            return reduce(self, inputs)
        results = reduce(self, tuple(each.to(tl.float32) if each.dtype.is_floating() else each for each in inputs))
        return tuple(each.to(like.dtype) for each, like in zip(results, inputs, strict=True))

    dot = builder.create_dot
    builder.create_dot = lambda self, x, y, *rest: dot(self, widened(x), widened(y), *rest)
    builder.get_bf16 = lambda self, value: cast_impl(self, self.get_fp32(value), tl.bfloat16)
    builder.cast_impl, builder.create_atomic_rmw = cast_impl, create_atomic_rmw
    reductions.apply = apply
    for name in ("unary_op", "binary_op", "ternary_op", "create_fma", "create_erf", "create_rsqrt"):
        setattr(builder, name, in_float32(getattr(builder, name)))


def _pass_floats_as_float32(interpreter: Any, tl: Any) -> None:
    """Left as a Python float, an argument would take the other operand's dtype, and dividing by 0 would raise."""
    convert = interpreter._implicit_cvt

    def converted(argument: Any) -> Any:
        if not isinstance(argument, float):
            return convert(argument)
        return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)

    interpreter._implicit_cvt = converted


def _accept_what_the_compiler_does(interpreter: Any, tl: Any) -> None:
    from triton.language.extra import cuda, hip, libdevice

    # Older compilers, for which these kernels were written, take `scalar[:, None]`.
    index = tl.tensor.__getitem__
    tl.tensor.__getitem__ = tl.core.builtin(lambda x, at, **builder: index(x, at if x.shape else None, **builder))
    # Kernels inherit the interpreter's globals, and give range() hints for scheduling.
    interpreter.range = lambda *bounds, **hints: builtins.range(*bounds)

    def elementwise(function: Any, *operands: Any) -> Any:
        tensors = [each if isinstance(each, tl.tensor) else tl.full([], each, tl.float32) for each in operands]
        like = max(tensors, key=lambda each: len(each.shape))
        if like.dtype.is_bf16():
            return elementwise(function, *(each.to(tl.float32) for each in tensors)).to(like.dtype)
        data = function(*(each.handle.data for each in tensors))
        dtype = tl.int1 if data.dtype == bool else like.dtype
        data = data if data.dtype == bool else data.astype(like.handle.data.dtype)
        full_type = tl.block_type(dtype, list(data.shape)) if like.shape else dtype
        return tl.tensor(interpreter.TensorHandle(data, dtype), full_type)

    for name, stub in inspect.getmembers(libdevice, inspect.isfunction):
        numpy_name = name.removeprefix("fast_").removesuffix("f") if name.startswith("fast_") else name
        function = _UNLIKE_NUMPY.get(name) or getattr(np, numpy_name, None)
        if function:
            for module in (libdevice, cuda.libdevice, hip.libdevice):
                setattr(module, name, functools.partial(elementwise, function))
        else:
            setattr(libdevice, name, getattr(cuda.libdevice, name, stub))  # The stub would silently return None.
    # In Triton 2, tl.math was libdevice.
    tl.math.max, tl.math.min = (lambda x, y: tl.maximum(x, y)), (lambda x, y: tl.minimum(x, y))
    for name in vars(libdevice).keys() - vars(tl.math).keys():
        setattr(tl.math, name, getattr(libdevice, name))


class _BlockPointer(NamedTuple):
    """What `tl.make_block_ptr` returns. Many kernels use it, and recent releases of Triton have removed it."""

    base: Any
    shape: Any
    strides: Any
    offsets: Any
    block_shape: Any
    order: Any

    @property
    def dtype(self) -> Any:
        return self.base.dtype

    @property
    def type(self) -> Any:
        return self.base.type

    def advance(self, offsets: Any) -> "_BlockPointer":
        return self._replace(offsets=[old + step for old, step in zip(self.offsets, offsets, strict=True)])

    def addresses(self, tl: Any, checked_dims: Any) -> tuple[Any, Any]:
        pointers, mask = self.base, None
        checked_dims = [checked_dims] if isinstance(checked_dims, int) else checked_dims or ()
        for dim, size in enumerate(self.block_shape):
            index = (self.offsets[dim] + tl.arange(0, size)).to(tl.int64)
            index = index.reshape([size if other == dim else 1 for other in range(len(self.block_shape))])
            pointers += index * self.strides[dim]
            if dim in checked_dims:
                inside = (index >= 0) & (index < self.shape[dim])
                mask = inside if mask is None else mask & inside
        return pointers, mask


def _restore_block_pointers(interpreter: Any, tl: Any) -> None:
    if hasattr(interpreter.InterpreterBuilder, "create_make_block_ptr"):
        return
    load, store = (functools.partial(each, _semantic=interpreter.interpreter_semantic) for each in (tl.load, tl.store))

    def load_block(pointer: Any, *args: Any, boundary_check: Any = (), padding_option: str = "", **options: Any) -> Any:
        if not isinstance(pointer, _BlockPointer):
            return load(pointer, *args, **options)
        pointers, mask = pointer.addresses(tl, boundary_check)
        return load(pointers) if mask is None else load(pointers, mask, np.nan if padding_option == "nan" else 0)

    def store_block(pointer: Any, value: Any, *args: Any, boundary_check: Any = (), **options: Any) -> Any:
        if not isinstance(pointer, _BlockPointer):
            return store(pointer, value, *args, **options)
        pointers, mask = pointer.addresses(tl, boundary_check)
        return store(pointers, value, mask)

    tl.load, tl.store, tl.make_block_ptr = load_block, store_block, _BlockPointer
    _BlockPointer.load, _BlockPointer.store = load_block, store_block  # type: ignore[attr-defined]
    tl.advance = lambda base, offsets: base.advance(offsets)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _take_the_first_configuration() -> None:
    """An autotuner needs a GPU's timer. Like it, this passes over a configuration that fails a static assertion."""
    from triton.runtime.autotuner import Autotuner

    create, run = Autotuner.__init__, Autotuner.run

    def without_a_key(self: Any, fn: Any, arg_names: Any, configs: Any, key: Any, *args: Any, **kwargs: Any) -> None:
        create(self, fn, arg_names, configs, [], *args, **kwargs)  # Triton 3.9 refuses a key that names no argument.

    def run_first(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.nargs, single = dict(zip(self.arg_names, args, strict=False)), copy.copy(self)
        configs = list(self.prune_configs(kwargs) if len(self.configs) > 1 else self.configs)
        for config in configs:
            self.best_config, single.configs = config, [config]
            try:
                return run(single, *args, **kwargs)
            except Exception as error:
                *_, cause = _causes(error)
                if config is configs[-1] or traceback.extract_tb(cause.__traceback__)[-1].name != "_new_static_assert":
                    raise

    Autotuner.__init__, Autotuner.run = without_a_key, run_first


def _skip_needless_work(interpreter: Any) -> None:
    """The interpreter patches triton.language anew for each nested call, and prepares assertions that are off."""
    vars(interpreter.interpreter_builder.options)["sanitize_overflow"] = False
    patch, patched = interpreter._patch_lang, set()

    def once(function: Any) -> Any:
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
            # Older releases call int() on an array, which NumPy 2.4 refuses.
            interpreter.tl.tensor.__index__ = lambda x: int(x.handle.data.item())
        return SimpleNamespace(restore=lambda: None)  # It has nothing to undo.

    interpreter._patch_lang = once


def check_addresses(package: str) -> None:
    """Makes the package's kernels raise on an access outside their arguments' storage, as a memory checker would.

    Such a write would otherwise corrupt the heap, and fail some later test.
    """
    _checked_packages.add(package)


def _storages(argument: Any) -> Iterator[torch.UntypedStorage]:
    if isinstance(argument, torch.Tensor):
        yield argument.untyped_storage()
    elif isinstance(argument, tuple):
        for each in argument:
            yield from _storages(each)
    elif hasattr(argument, "base"):  # A tensor descriptor and a reinterpreted tensor have this.
        yield from _storages(argument.base)


def _watch_launches(interpreter: Any) -> None:
    """Counts launches, checks addresses, and declines a kernel that needs what the interpreter lacks."""
    executor, builder = interpreter.GridExecutor, interpreter.InterpreterBuilder
    launch, int_to_pointer = executor.__call__, builder.create_int_to_ptr
    spans: list[tuple[int, int]] = []

    def watched_launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        global launches
        launches += 1
        if self.fn.__module__.partition(".")[0] in _checked_packages:
            storages = _storages((*args, *kwargs.values()))
            spans[:] = ((each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages)
        try:
            with np.errstate(all="ignore"):
                return launch(self, *args, **kwargs)
        except Exception as error:
            *_, cause = _causes(error)
            if isinstance(cause, NotImplementedError):  # An example is inline assembly.
                raise NotImplementedError(f"Triton's interpreter cannot run it: {cause}") from None
            error.with_traceback(cause.__traceback__)  # This shows the kernel's own line.
            raise
        finally:
            spans.clear()

    def from_integer(self: Any, *args: Any) -> Any:
        spans.clear()  # A table of addresses may point to any tensor.
        return int_to_pointer(self, *args)

    def check(verb: str, addresses: Any, mask: Any) -> None:
        first, last = int(addresses.min()), int(addresses.max())
        if not any(start <= first and last < end for start, end in spans):
            outside = np.broadcast_to(mask, addresses.shape).astype(bool)
            for start, end in spans:
                outside &= (addresses < start) | (addresses >= end)
            if outside.any():
                raise IndexError(f"the kernel {verb} outside its tensors")

    def add_check(name: str, verb: str, pointers_at: int, mask_at: int) -> None:
        access = getattr(builder, name)

        def checked(self: Any, *args: Any, **hints: Any) -> Any:
            if spans:
                check(verb, args[pointers_at].data, args[mask_at].data)
            return access(self, *args, **hints)

        setattr(builder, name, checked)

    executor.__call__, builder.create_int_to_ptr = watched_launch, from_integer
    add_check("create_masked_load", "reads", pointers_at=0, mask_at=1)
    add_check("create_masked_store", "writes", pointers_at=0, mask_at=2)
    add_check("create_atomic_rmw", "writes", pointers_at=1, mask_at=3)


def _interpret_earlier_functions() -> None:
    """If Triton was imported before `enable`, its own helpers, such as tl.max, were made for the compiler."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    interpreted = functools.cache(InterpretedFunction)
    JITFunction.__call__ = lambda self, *args, **kwargs: interpreted(self.fn)(*args, **kwargs)
