"""Makes Triton's interpreter compute what its compiler would, so that GPU kernels run unedited on a CPU.

It patches the internals of Triton 3.9. Call `enable` before the first kernel is imported.
"""

import builtins
import functools
import os
from typing import Any

import numpy as np
import torch


@functools.cache
def enable() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    _compute_in_bfloat16(interpreter, tl)
    _pass_floats_as_float32(interpreter, tl)
    _accept_what_the_compiler_does(interpreter, tl)
    _patch_each_module_once(interpreter)
    _interpret_earlier_functions()


def _compute_in_bfloat16(interpreter: Any, tl: Any) -> None:
    """Fixes bfloat16, which the interpreter stores as integers, computes on as integers, and converts by truncating."""
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def widened(x: Any) -> Any:
        if x.dtype.scalar != tl.bfloat16:
            return x
        return handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounded(data: Any) -> Any:
        return handle(torch.from_numpy(np.array(data, np.float32)).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def cast_impl(self: Any, x: Any, dtype: Any) -> Any:
        return rounded(widened(x).data) if dtype.scalar == tl.bfloat16 else cast(self, widened(x), dtype)

    def binary_op(self: Any, x: Any, y: Any, op: Any) -> Any:
        result = binary(self, widened(x), widened(y), op)
        return rounded(result.data) if x.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result

    def create_dot(self: Any, x: Any, y: Any, *rest: Any) -> Any:
        return dot(self, widened(x), widened(y), *rest)

    builder.cast_impl, builder.binary_op, builder.create_dot = cast_impl, binary_op, create_dot


def _pass_floats_as_float32(interpreter: Any, tl: Any) -> None:
    """Left as a Python float, an argument would take the other operand's dtype, and dividing by 0 would raise."""
    convert = interpreter._implicit_cvt

    def converted(argument: Any) -> Any:
        if not isinstance(argument, float):
            return convert(argument)
        return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)

    interpreter._implicit_cvt = converted


def _accept_what_the_compiler_does(interpreter: Any, tl: Any) -> None:
    from triton.language.extra import libdevice

    # Older compilers, for which these kernels were written, take `scalar[:, None]`.
    index = tl.tensor.__getitem__
    tl.tensor.__getitem__ = tl.core.builtin(lambda x, at, **builder: index(x, at if x.shape else None, **builder))
    libdevice.isnan = lambda x: x != x
    # Kernels inherit the interpreter's globals, and give range() hints for scheduling.
    interpreter.range = lambda *bounds, **hints: builtins.range(*bounds)


def _patch_each_module_once(interpreter: Any) -> None:
    """This is only for speed: the interpreter patches triton.language anew for each nested call."""
    patch, patched = interpreter._patch_lang, set()

    def once(function: Any) -> Any:
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return interpreter._LangPatchScope()  # It has nothing to undo.

    interpreter._patch_lang = once


@functools.cache
def check_addresses(package: str) -> None:
    """Makes the package's kernels raise on an access outside their arguments' storage, as a memory checker would.

    Such a write would otherwise corrupt the heap, and fail some later test. Call `enable` first.
    """
    from triton.runtime import interpreter

    executor, builder = interpreter.GridExecutor, interpreter.InterpreterBuilder
    launch, load, store = executor.__call__, builder.create_masked_load, builder.create_masked_store
    spans: list[tuple[int, int]] = []

    def checked_launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.fn.__module__.partition(".")[0] == package:
            storages = (each.untyped_storage() for each in (*args, *kwargs.values()) if torch.is_tensor(each))
            spans[:] = ((each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages)
        try:
            return launch(self, *args, **kwargs)
        finally:
            spans.clear()

    def check(verb: str, pointers: Any, mask: Any) -> None:
        if spans and (used := pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]).size:
            first, last = int(used.min()), int(used.max())
            if not any(start <= first and last < end for start, end in spans):
                raise IndexError(f"the kernel {verb} outside its tensors")

    def checked_load(self: Any, pointers: Any, mask: Any, *rest: Any) -> Any:
        check("reads", pointers, mask)
        return load(self, pointers, mask, *rest)

    def checked_store(self: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        check("writes", pointers, mask)
        return store(self, pointers, value, mask, *rest)

    executor.__call__ = checked_launch
    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store


def _interpret_earlier_functions() -> None:
    """If Triton was imported before `enable`, its own helpers, such as tl.max, were made for the compiler."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    interpreted = functools.cache(InterpretedFunction)
    JITFunction.__call__ = lambda self, *args, **kwargs: interpreted(self.fn)(*args, **kwargs)
