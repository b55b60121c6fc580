"""Lets listeners hear compiled code.

Fused kernels stay calls, so Inductor only has to say which module each stems from. Other attention is compiled into
plain operators. For that, a tap joins the graph: an operator that reads tensors at run time, and that nothing reads.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
from torch import Tensor
from torch._higher_order_ops import effects
from torch.fx import traceback as fx_traceback
from torch.utils import _python_dispatch, _pytree

from sdpa_harness.capturing import module_names
from sdpa_harness.capturing.hooks import common

STAYS_COMPILED = torch.__version__ >= "2.8"

_Mode = torch._C._TorchDispatchModeKey
_TAKES_TAPS = ("tag_activation_checkpoint", "wrap")  # The graphs in other such operators may have no effects.
_CHECKPOINT_MODES = ("_CachingTorchDispatchMode", "_CachedTorchDispatchMode")

_sites: list[Callable[[list[Tensor], list[int]], Any]] = []
_results = weakref.WeakKeyDictionary[Any, Any]()  # What each tap gave, by the storage of its ticket.


def install(stack: ExitStack) -> None:
    if not STAYS_COMPILED:
        stack.enter_context(torch._dynamo.config.patch(disable=True))
        return
    # Code that was compiled without taps must not run here, and code with them must not run elsewhere.
    torch._dynamo.reset_code_caches()
    stack.callback(torch._dynamo.reset_code_caches)
    common.replace(stack, torch._inductor.config, "fx_graph_cache", False)
    common.replace(stack, torch._inductor.config, "fx_graph_remote_cache", False)
    common.replace(stack, torch._functorch.config, "enable_autograd_cache", False)
    common.replace(stack, torch._functorch.config, "enable_remote_autograd_cache", False)
    common.when_imported(stack, "torch._inductor.ir", lambda ir: _mark_attention_kernels(stack, ir.ExternKernel))


def _mark_attention_kernels(stack: ExitStack, kernel_class: Any) -> None:
    comment = kernel_class.codegen_comment

    def with_mark(kernel: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        comment(kernel, wrapper, *args, **kwargs)
        if any(word in str(kernel.op_overload) for word in ("attention", "transformer", "rng_state")):
            path = next(filter(None, map(module_names.path_of, (kernel.fx_node, *kernel.origins))), "")
            wrapper.writeline(f"{wrapper.comment} {module_names.MARK}{path}")

    common.replace(stack, kernel_class, "codegen_comment", with_mark)


def is_tracing() -> bool:
    """Returns whether the tensors at hand stand for later ones, as they do for torch.compile and torch.export."""
    return any(torch._C._get_dispatch_mode(mode) for mode in (_Mode.FAKE, _Mode.FUNCTIONAL, _Mode.PROXY))


def traced_path(kernel: str) -> str | None:
    """Returns the path of the module that torch.compile is tracing, or None if this is no place for a tap."""
    if not torch._C._get_dispatch_mode(_Mode.FUNCTIONAL) or torch.compiler.is_exporting():
        return None
    running = (frame.f_locals.get("n") for frame in module_names.frames() if frame.f_code.co_name == "run_node")
    # Inductor traces its own patterns too, which are functions and no graphs.
    nodes = list(dict.fromkeys(node for node in running if isinstance(node, torch.fx.Node)))
    if not nodes or not torch._guards.CompileContext.try_get():
        return None
    path = module_names.path_of(nodes[0])
    operators = (node.target for node in nodes[1:] if isinstance(node.target, torch._ops.HigherOrderOperator))
    if outer := next((each.name() for each in operators if each.name() not in _TAKES_TAPS), None):
        if torch._C._get_dispatch_mode(_Mode.PROXY):
            common.count(kernel, f"it is compiled inside {outer}, so it is counted once, however often it runs", path)
        return None
    return path


def report(kernel: str, function: Callable[..., object], *arguments: Any, widened: bool = False) -> None:
    """Calls `function(path, *arguments)` with real tensors: now, or whenever the code that is being traced runs."""
    if not is_tracing():
        function(None, *arguments)
    elif (path := traced_path(kernel)) is not None:
        tap(functools.partial(function, path), *arguments, widened=widened)


def tap(function: Callable[..., object], *arguments: Any, widened: bool = False) -> Tensor:
    """Has the compiled code call the function. Returns a ticket, which later taps can redeem for its result.

    Inductor rounds to half precision only what it stores. With `widened`, half tensors travel as float32, so that the
    tap makes it round nothing that the program goes on to use. They may then lose their strides.
    """
    leaves, structure = _pytree.tree_flatten(arguments)
    kinds = [Tensor if isinstance(each, Tensor) else int if isinstance(each, torch.SymInt) else None for each in leaves]
    constants = [each for each, kind in zip(leaves, kinds, strict=True) if kind is None]
    tensors = [each.detach() for each in leaves if isinstance(each, Tensor)]
    dtypes = [each.dtype for each in tensors]

    def site(tensors: list[Tensor], sizes: list[int]) -> Any:
        sources: dict[Any, Any] = {Tensor: map(Tensor.to, tensors, dtypes), int: iter(sizes), None: iter(constants)}
        with common.quietly():
            arguments = _pytree.tree_unflatten([next(sources[kind]) for kind in kinds], structure)
        return function(*arguments)

    _sites.append(site)
    tensors = [each.float() if widened and each.dtype in (torch.float16, torch.bfloat16) else each for each in tensors]
    sizes: list[Any] = [each for each in leaves if isinstance(each, torch.SymInt)]
    with _outside_checkpoints() as is_recomputation:
        ticket: Tensor = (_ticket if is_recomputation else _tap_operator())(len(_sites) - 1, tensors, sizes)
    return ticket


@contextmanager
def _outside_checkpoints() -> Iterator[bool]:
    """A compiled checkpoint cannot hold an effect. Yields whether it is being traced for the second time."""
    with ExitStack() as stack:
        modes = [type(each).__name__ for each in _python_dispatch._get_current_dispatch_mode_stack()]
        for _ in itertools.takewhile(_CHECKPOINT_MODES.__contains__, reversed(modes)):
            stack.enter_context(_python_dispatch._pop_mode_temporarily())
        meta = {name: each for name, each in fx_traceback.current_meta.items() if name != "recompute"}
        common.replace(stack, fx_traceback, "current_meta", meta)
        yield _CHECKPOINT_MODES[1] in modes


def _ticket(site: int, tensors: list[Tensor], sizes: list[int]) -> Tensor:
    return tensors[0].new_empty(1, dtype=torch.uint8)


@functools.cache
def _tap_operator() -> Any:
    @torch.library.custom_op("sdpa_harness::tap", mutates_args=())
    def operator(site: int, tensors: list[Tensor], sizes: list[int]) -> Tensor:
        ticket = _ticket(site, tensors, sizes)
        _results[ticket.untyped_storage()] = _sites[site](tensors, sizes)
        return ticket

    operator.register_fake(_ticket)
    # Without an effect, it would be removed as dead code.
    effects._register_effectful_op(torch.ops.sdpa_harness.tap.default, effects._EffectType.ORDERED)
    return operator


class LaterFollowers:
    """Stands for the followers that a tap will make, while the backward is traced."""

    def __init__(self, ticket: Tensor) -> None:
        self._ticket = ticket

    def start_backward(self, learned: Sequence[str], grad_out: Tensor) -> None:
        tap(_tell, self._ticket, common.Followers.start_backward, learned, grad_out, widened=True)

    def gradient(self, name: str, found: Tensor) -> None:
        tap(_tell, self._ticket, common.Followers.gradient, name, found, widened=True)


def _tell(ticket: Tensor, method: Callable[..., None], *arguments: Any) -> None:
    if followers := _results.get(ticket.untyped_storage()):
        method(followers, *arguments)
