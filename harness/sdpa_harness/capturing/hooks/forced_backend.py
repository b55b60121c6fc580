"""Sends SDPA calls to the backend that a capture forces. A call that it declines goes to torch's own choice.

Makes an attention call eagerly in the midst of compiled code, as one operator with a backward of its own.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sdpa_cases import CaseError
from sdpa_harness.backends.base import Answer, Declined, SdpaBackend
from sdpa_harness.backends.families.torch_sdpa import TorchBackend
from sdpa_harness.backends.registry import BUILT_IN
from sdpa_harness.capturing.describe import describe
from sdpa_harness.capturing.hooks import common, compiler
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.capturing.recorder import Sighting
from sdpa_harness.checks.check import Target
from sdpa_harness.checks.loading import load_backend
from sdpa_harness.errors import UsageError
from sdpa_harness.oracle.conventions import Conventions


def backend_to_force(name: str) -> SdpaBackend:
    if not isinstance(backend := load_backend(Target(name)), SdpaBackend):
        raise UsageError(f"{name} takes packed requests, so it cannot stand in for SDPA")
    return backend


def _forced_name() -> str | None:
    return next((each.settings.backend for each in reversed(common.recorders) if each.settings.backend), None)


def traced(call: Call) -> Tensor:
    """The compiler knows torch's own kernels. Any other is kept from it, as one operator."""
    if not (name := _forced_name()) or not compiler.STAYS_COMPILED or torch.compiler.is_exporting():
        return call.on()
    if not isinstance(backend := BUILT_IN.get(name), TorchBackend):
        return attention(call)
    with contextlib.suppress(Declined), backend.forcing():
        return call.on()
    return call.on()


def eager(call: Call) -> Tensor:
    """Raises NotTaken if no backend is forced, or if it declines."""
    if not (name := _forced_name()):
        raise common.NotTaken
    with common.quietly():
        backend = backend_to_force(name)
        try:
            problem = describe(call).case.problem
        except CaseError:
            raise common.NotTaken from None
        conventions = backend.support.conventions
        means_another = problem.causal and problem.q_len != problem.kv_len and conventions.causal != "top_left"
        if means_another or backend.why_unavailable(call.q.device) or backend.support.objection(problem):
            raise common.NotTaken

    def run(call: Call) -> Tensor:
        try:
            with common.deaf():
                return call.on(backend.attention(Answer(watched=False), problem))
        except Declined:
            raise common.NotTaken from None

    is_math = backend.forced_kernel == "math"
    conventions = Conventions(precision=common.matmul_precision(call.q)) if is_math else conventions
    return common.attend(Sighting(call, name, conventions=conventions, again=run), run, fused=not is_math)


_Key = torch._C.DispatchKey
_graphs = weakref.WeakKeyDictionary[Any, tuple[Tensor, list[Tensor]]]()  # Each is found by its ticket's storage.


def attention(call: Call) -> Tensor:
    """Puts the call into the graph that is being traced. Its output is contiguous, whichever kernel makes it."""
    options = {name: each for name, each in call.options.items() if name != "attn_mask"}
    learned = [name in call.learned for name in call.tensors]
    out: Tensor = _operator()(list(call.tensors.values()), learned, **options)[0]
    return out


@contextlib.contextmanager
def _with_autograd() -> Iterator[None]:
    """An operator's kernel runs below autograd."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(_Key.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(_Key.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def _forward(
    tensors: list[Tensor],
    learned: list[bool],
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor]:
    options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    with _with_autograd() if any(learned) else contextlib.nullcontext():
        own = [each.detach().requires_grad_(wanted) for each, wanted in zip(tensors, learned, strict=True)]
        out = Call.of(*own[:3], attn_mask=own[3] if own[3:] else None, **options).on()
    ticket = out.new_empty(1, dtype=torch.uint8)
    _graphs[ticket.untyped_storage()] = out, [each for each in own if each.requires_grad]
    return _fresh(out), ticket


def _forward_shapes(tensors: list[Tensor], learned: list[bool], *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    q, k, v = tensors[:3]
    leading = torch.broadcast_shapes(*(each.shape[:-3] for each in (q, k, v)))
    heads = (max(each.shape[-3] for each in (q, k, v) if each.dim() > 2),) if q.dim() > 2 else ()
    return q.new_empty(*leading, *heads, q.shape[-2], v.shape[-1]), q.new_empty(1, dtype=torch.uint8)


def _backward(ticket: Tensor, grad_out: Tensor, tensors: list[Tensor], learned: list[bool]) -> list[Tensor]:
    """Passing the tensors again keeps the compiler from using their memory for something else in the meantime."""
    with _with_autograd():
        gradients = torch.autograd.grad(*_graphs[ticket.untyped_storage()], grad_out, retain_graph=True)
    return [_fresh(each) for each in gradients]


def _backward_shapes(ticket: Tensor, grad_out: Tensor, tensors: list[Tensor], learned: list[bool]) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in itertools.compress(tensors, learned)]


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor.detach())


@functools.cache
def _operator() -> Any:
    define: Any = functools.partial(torch.library.custom_op, mutates_args=())
    forward = define("sdpa_harness::eager_attention", _forward, tags=(torch.Tag.nondeterministic_seeded,))
    backward = define("sdpa_harness::eager_attention_backward", _backward)
    forward.register_fake(_forward_shapes)
    backward.register_fake(_backward_shapes)

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(output[1], *inputs[0])
        ctx.learned = inputs[1]

    def differentiate(ctx: Any, grad_out: Tensor, _: Tensor) -> tuple[Any, ...]:
        ticket, *tensors = ctx.saved_tensors
        gradients = iter(backward(ticket, grad_out, tensors, ctx.learned))
        return [next(gradients) if wanted else None for wanted in ctx.learned], *[None] * (
            len(ctx.needs_input_grad) - 1
        )

    forward.register_autograd(differentiate, setup_context=save)
    return forward
