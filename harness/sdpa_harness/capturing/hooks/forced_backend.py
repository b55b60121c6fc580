"""Sends SDPA calls to the backend of `capture --backend`. A call that it declines goes to torch's own choice.

The compiler knows torch's own kernels. Any other backend runs eagerly inside the graph, as one custom operator.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sdpa_cases import CaseError
from sdpa_harness.backends import Answer, Declined, SdpaBackend
from sdpa_harness.backends.loading import BUILT_IN, load_backend
from sdpa_harness.backends.torch_kernels import TorchBackend
from sdpa_harness.capturing import hooks
from sdpa_harness.capturing.describe import describe
from sdpa_harness.capturing.hooks import compiler
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.capturing.recorder import ObservedCall
from sdpa_harness.errors import UsageError
from sdpa_harness.targets import Target


def load_sdpa_backend(name: str) -> SdpaBackend:
    if not isinstance(backend := load_backend(Target(name)), SdpaBackend):
        raise UsageError(f"{name} takes packed requests, so it cannot stand in for SDPA")
    return backend


def _forced_name() -> str | None:
    return next((recorder.backend for recorder in reversed(hooks.recorders) if recorder.backend), None)


def run(call: Call) -> Tensor:
    """Records an eager call and makes it on the forced backend. Raises Cancelled if there is none, or it declines."""
    if not (name := _forced_name()):
        raise hooks.Cancelled
    with hooks.hidden():
        backend = load_sdpa_backend(name)
        try:
            problem = describe(call).case.problem
        except CaseError:
            raise hooks.Cancelled from None
        conventions = backend.support.conventions
        aligns_differently = problem.causal and problem.q_len != problem.kv_len and conventions.causal != "top_left"
        if aligns_differently or backend.why_unavailable(call.q.device) or backend.support.first_unsupported(problem):
            raise hooks.Cancelled

    def run_backend(call: Call) -> Tensor:
        try:
            with hooks.unrecorded():
                return call.run(backend.attention(Answer(watched=False), problem))
        except Declined:
            raise hooks.Cancelled from None

    if is_math := backend.forced_kernel == "math":
        conventions = hooks.matmul_conventions(call.q)
    observed = ObservedCall(call, name, conventions, rerun=run_backend)
    return hooks.record_and_run(observed, run_backend, fused=not is_math)


def trace(call: Call) -> Tensor:
    """Puts a call into the graph that is being traced, on the forced backend if there is one."""
    if not (name := _forced_name()) or not compiler.IS_SUPPORTED or torch.compiler.is_exporting():
        return call.run()
    if isinstance(backend := BUILT_IN.get(name), TorchBackend):
        with contextlib.suppress(Declined), backend.forcing():
            return call.run()
        return call.run()
    options = {"dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False} | call.options
    options.pop("attn_mask", None)
    learned = [name in call.learned for name in call.tensors]
    out: Tensor = _eager_operator()(list(call.tensors.values()), learned, **options)[0]
    return out


@contextlib.contextmanager
def _with_autograd() -> Iterator[None]:
    """Turns autograd on again inside a custom operator, whose kernel runs below it."""
    exclude, keys = torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey
    with exclude(keys.AutogradFunctionality, False), exclude(keys.ADInplaceOrView, False), torch.enable_grad():
        yield


def _forward(
    tensors: list[Tensor], learned: list[bool], dropout_p: float, is_causal: bool, scale: float | None, enable_gqa: bool
) -> tuple[Tensor, Tensor]:
    """Returns the output, which is contiguous whichever kernel makes it, and a handle of its autograd graph."""
    options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    with _with_autograd() if any(learned) else contextlib.nullcontext():
        leaves = [each.detach().requires_grad_(wanted) for each, wanted in zip(tensors, learned, strict=True)]
        out = Call.of(*leaves[:3], attn_mask=leaves[3] if len(leaves) > 3 else None, **options).run()
    handle = out.new_empty(1, dtype=torch.uint8)
    compiler.objects[handle.untyped_storage()] = out, [each for each in leaves if each.requires_grad]
    return out.new_empty(out.shape).copy_(out.detach()), handle


def _fake_forward(tensors: list[Tensor], *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    q, k, v = tensors[:3]
    leading = torch.broadcast_shapes(*(each.shape[:-3] for each in (q, k, v)))
    heads = (max(each.shape[-3] for each in (q, k, v) if each.dim() > 2),) if q.dim() > 2 else ()
    return q.new_empty(*leading, *heads, q.shape[-2], v.shape[-1]), q.new_empty(1, dtype=torch.uint8)


def _backward(handle: Tensor, grad_out: Tensor, tensors: list[Tensor], learned: list[bool]) -> list[Tensor]:
    """Passing the tensors again keeps the compiler from using their memory for something else in the meantime."""
    out, leaves = compiler.objects[handle.untyped_storage()]
    with _with_autograd():
        gradients = torch.autograd.grad(out, leaves, grad_out, retain_graph=True)
    return [each.new_empty(each.shape).copy_(each.detach()) for each in gradients]


def _fake_backward(handle: Tensor, grad_out: Tensor, tensors: list[Tensor], learned: list[bool]) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in itertools.compress(tensors, learned)]


@functools.cache
def _eager_operator() -> Any:
    define: Any = functools.partial(torch.library.custom_op, mutates_args=())
    forward = define("sdpa_harness::eager_attention", _forward, tags=(torch.Tag.nondeterministic_seeded,))
    backward = define("sdpa_harness::eager_attention_backward", _backward)
    forward.register_fake(_fake_forward)
    backward.register_fake(_fake_backward)

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(output[1], *inputs[0])
        ctx.learned = inputs[1]

    def differentiate(ctx: Any, grad_out: Tensor, _: Tensor) -> tuple[Any, ...]:
        handle, *tensors = ctx.saved_tensors
        gradients = iter(backward(handle, grad_out, tensors, ctx.learned))
        return [next(gradients) if wanted else None for wanted in ctx.learned], None, None, None, None, None

    forward.register_autograd(differentiate, setup_context=save)
    return forward
