"""Lets the hooks that record attention calls see those of code under torch.compile.

Compiled code still calls fused kernels, so Inductor only has to name each call's module. Other attention is decomposed
into plain operators, so the graph gets a callback: a custom operator that calls a Python function at run time.
A kernel that the compiler does not know, as with `capture --backend`, runs eagerly in another custom operator.
"""

import functools
import itertools
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import traceback as fx_traceback

from sdpa_harness.capturing import dispatch, hooks
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.capturing.module_names import PATH_COMMENT, frames, module_path_of, variables_of
from sdpa_harness.capturing.signals import suppressing_ours

IS_SUPPORTED = torch.__version__ >= "2.8"

_ALLOW_CALLBACKS = ("tag_activation_checkpoint", "wrap")  # Other higher-order operators allow no side effects.
_CHECKPOINT_MODE, _RECOMPUTE_MODE = "_CachingTorchDispatchMode", "_CachedTorchDispatchMode"

_callbacks: list[Callable[[list[Tensor], list[int]], Any]] = []
# A graph passes only tensors. So our operators pass an object as a handle: a tensor whose storage is its key here.
_objects = weakref.WeakKeyDictionary[Any, Any]()


def install(stack: ExitStack) -> None:
    """The compiler reads its settings on import, so the program must be the one to import it."""
    if IS_SUPPORTED:
        hooks.when_imported(stack, "torch._dynamo", _compile_afresh)
        hooks.when_imported(stack, "torch._inductor.ir", _add_path_comments)


def _compile_afresh(stack: ExitStack, dynamo: Any) -> None:
    """Code that was compiled without callbacks must not run here, and code with them must not run elsewhere."""
    config = torch.compiler.config
    dispatch.patch(stack, config, "cache_key_tag", config.cache_key_tag + uuid.uuid4().hex)
    dynamo.reset_code_caches()  # torch.compiler.reset would also forget which shapes are dynamic.
    stack.callback(dynamo.reset_code_caches)


def _add_path_comments(stack: ExitStack, ir: Any) -> None:
    """Has Inductor write a comment with the module's path before each call of an attention kernel."""
    original = ir.ExternKernel.codegen_comment

    def codegen_comment(kernel: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        original(kernel, wrapper, *args, **kwargs)
        with suppressing_ours():  # Without the comment, a call is named after an outer module.
            if any(word in str(kernel.op_overload) for word in ("attention", "transformer", "rng_state")):
                paths = (module_path_of(node) for node in (kernel.fx_node, *kernel.origins))
                wrapper.writeline(f"{wrapper.comment} {PATH_COMMENT}{next(filter(None, paths), '')}")

    dispatch.patch(stack, ir.ExternKernel, "codegen_comment", codegen_comment)


def _is_active(mode: str) -> bool:
    return bool(torch._C._get_dispatch_mode(getattr(torch._C._TorchDispatchModeKey, mode)))


def is_tracing() -> bool:
    """Returns whether tensors are placeholders now, as they are while torch.compile or torch.export traces."""
    return any(map(_is_active, ("FAKE", "FUNCTIONAL", "PROXY")))


def _running_nodes() -> list[torch.fx.Node]:
    """Returns the nodes of the program's graph that torch.compile is tracing, from the innermost on."""
    is_exporting = getattr(torch.compiler, "is_exporting", bool)()
    if is_exporting or not _is_active("FUNCTIONAL") or not torch._guards.CompileContext.try_get():
        return []
    # Inductor traces its own patterns too. They are functions, so no node is running.
    running = (variables_of(frame).get("n") for frame in frames() if frame.f_code.co_name == "run_node")
    return list(dict.fromkeys(node for node in running if isinstance(node, torch.fx.Node)))


def count_once(kernel: str, reason: str) -> None:
    """Counts a call that is being traced, and that cannot be watched when it runs."""
    if _is_active("PROXY") and (nodes := _running_nodes()):
        hooks.skip(kernel, f"{reason}, so it is counted once, however often it runs", module_path_of(nodes[0]))


def traced_module_path(kernel: str) -> str | None:
    """Returns the path of the module that torch.compile is tracing, or None if no callback can be added here."""
    if not (nodes := _running_nodes()):
        return None
    if not IS_SUPPORTED:
        count_once(kernel, "it is compiled by a torch before 2.8")
        return None
    for outer in (node.target for node in nodes[1:]):
        if getattr(outer, "namespace", None) == "higher_order" and str(outer) not in _ALLOW_CALLBACKS:
            count_once(kernel, f"it is compiled inside {outer}")
            return None
    return module_path_of(nodes[0])


def call_at_run_time(kernel: str, function: Callable[..., object], *arguments: Any, upcast: bool = False) -> None:
    """Calls `function(module_path, *arguments)` with real tensors: now, or whenever the code being traced runs."""
    if not is_tracing():
        function(None, *arguments)
    elif (path := traced_module_path(kernel)) is not None:
        add_callback(functools.partial(function, path), *arguments, upcast=upcast)


def add_callback(function: Callable[..., object], *arguments: Any, upcast: bool = False) -> Tensor:
    """Has the graph that is being traced call the function. Returns the handle of its result.

    Inductor rounds to half precision only what it stores. With `upcast`, half tensors are passed as float32, so that
    the callback adds no rounding to values that the program goes on to use. Upcast tensors may lose their strides.
    """
    from torch.utils import _python_dispatch, _pytree

    leaves, structure = _pytree.tree_flatten(arguments)
    tensors = {at: leaf.detach() for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    sizes: dict[int, Any] = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, torch.SymInt)}
    # The callback outlives the trace, so it holds only the constants, and the positions of the other arguments.
    constants = {at: leaf for at, leaf in enumerate(leaves) if at not in tensors and at not in sizes}
    dtypes, positions = [each.dtype for each in tensors.values()], [*tensors, *sizes]

    def callback(_run: Callable[..., None], real_tensors: list[Tensor], real_sizes: list[int]) -> Any:
        with hooks.hidden_from_program():
            real = constants | dict(zip(positions, [*map(Tensor.to, real_tensors, dtypes), *real_sizes], strict=True))
        return function(*_pytree.tree_unflatten([real[at] for at in sorted(real)], structure))

    _callbacks.append(functools.partial(hooks.harmless, "compiled", callback, lambda *_: None))
    passed = list(tensors.values())
    if upcast:
        passed = [each.float() if each.dtype in (torch.float16, torch.bfloat16) else each for each in passed]
    # A compiled checkpoint cannot hold a side effect, so the callback goes outside it, and is not recomputed.
    with ExitStack() as stack:
        modes = [type(each).__name__ for each in _python_dispatch._get_current_dispatch_mode_stack()]
        for _ in itertools.takewhile(lambda mode: mode in (_CHECKPOINT_MODE, _RECOMPUTE_MODE), reversed(modes)):
            stack.enter_context(_python_dispatch._pop_mode_temporarily())
        meta = {name: each for name, each in fx_traceback.current_meta.items() if name != "recompute"}
        dispatch.patch(stack, fx_traceback, "current_meta", meta)
        operator = _new_handle if _RECOMPUTE_MODE in modes else _callback_operator()
        return operator(len(_callbacks) - 1, passed, list(sizes.values()))


def notify_at_run_time(handle: Tensor, method: Callable[..., None], *arguments: Any) -> None:
    """Has the graph that is being traced call `hooks.notify`, for the calls that an earlier callback has recorded."""

    def notify(real_handle: Tensor, *real_arguments: Any) -> None:
        hooks.notify(_objects.get(real_handle.untyped_storage()) or [], method, *real_arguments)

    add_callback(notify, handle, *arguments, upcast=True)


def _new_handle(index: int, tensors: list[Tensor], sizes: list[int]) -> Tensor:
    return tensors[0].new_empty(1, dtype=torch.uint8)


@functools.cache
def _callback_operator() -> Callable[..., Tensor]:
    from torch._higher_order_ops import effects

    @torch.library.custom_op("sdpa_harness::callback", mutates_args=())
    def operator(index: int, tensors: list[Tensor], sizes: list[int]) -> Tensor:
        handle = _new_handle(index, tensors, sizes)
        _objects[handle.untyped_storage()] = _callbacks[index](tensors, sizes)
        return handle

    operator.register_fake(_new_handle)
    # Without a side effect, the operator would be removed as dead code.
    effects._register_effectful_op(torch.ops.sdpa_harness.callback.default, effects._EffectType.ORDERED)
    return operator


def add_eager_attention(call: Call) -> Tensor:
    """Has the graph that is being traced make the SDPA call eagerly, as one custom operator with its own backward."""
    options = {"dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False} | call.options
    options.pop("attn_mask", None)
    needs_grad = [name in call.needs_grad for name in call.tensors]
    out: Tensor = _eager_operator()(list(call.tensors.values()), needs_grad, **options)[0]
    return out


@contextmanager
def _with_autograd() -> Iterator[None]:
    """Turns autograd on again inside a custom operator, whose kernel runs below the autograd dispatch keys."""
    with hooks.with_dispatch_keys("AutogradFunctionality", "ADInplaceOrView"), torch.enable_grad():
        yield


def _forward(
    tensors: list[Tensor],
    needs_grad: list[bool],
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the output, which is contiguous whichever kernel makes it, and a handle of its autograd graph."""
    options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    with _with_autograd() if any(needs_grad) else nullcontext():
        leaves = [each.detach().requires_grad_(wanted) for each, wanted in zip(tensors, needs_grad, strict=True)]
        out = Call.of(*leaves[:3], attn_mask=leaves[3] if len(leaves) > 3 else None, **options).run()
    handle = out.new_empty(1, dtype=torch.uint8)
    _objects[handle.untyped_storage()] = out, [each for each in leaves if each.requires_grad]
    return out.new_empty(out.shape).copy_(out.detach()), handle


def _fake_forward(tensors: list[Tensor], *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    q, k, v = tensors[:3]
    leading = torch.broadcast_shapes(*(each.shape[:-3] for each in (q, k, v)))
    heads = (max(each.shape[-3] for each in (q, k, v) if each.dim() > 2),) if q.dim() > 2 else ()
    return q.new_empty(*leading, *heads, q.shape[-2], v.shape[-1]), q.new_empty(1, dtype=torch.uint8)


def _backward(handle: Tensor, grad_out: Tensor, tensors: list[Tensor], needs_grad: list[bool]) -> list[Tensor]:
    """Passing the tensors again keeps the compiler from using their memory for something else in the meantime."""
    out, leaves = _objects[handle.untyped_storage()]
    with _with_autograd():
        gradients = torch.autograd.grad(out, leaves, grad_out, retain_graph=True)
    return [each.new_empty(each.shape).copy_(each.detach()) for each in gradients]


def _fake_backward(handle: Tensor, grad_out: Tensor, tensors: list[Tensor], needs_grad: list[bool]) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in itertools.compress(tensors, needs_grad)]


@functools.cache
def _eager_operator() -> Any:
    define: Any = functools.partial(torch.library.custom_op, mutates_args=())
    forward = define("sdpa_harness::eager_attention", _forward, tags=(torch.Tag.nondeterministic_seeded,))
    backward = define("sdpa_harness::eager_attention_backward", _backward)
    forward.register_fake(_fake_forward)
    backward.register_fake(_fake_backward)

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(output[1], *inputs[0])
        ctx.needs_grad = inputs[1]

    def differentiate(ctx: Any, grad_out: Tensor, _: Tensor) -> tuple[Any, ...]:
        handle, *tensors = ctx.saved_tensors
        gradients = iter(backward(handle, grad_out, tensors, ctx.needs_grad))
        return [next(gradients) if wanted else None for wanted in ctx.needs_grad], None, None, None, None, None

    forward.register_autograd(differentiate, setup_context=save)
    return forward
