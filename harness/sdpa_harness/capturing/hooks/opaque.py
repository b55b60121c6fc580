"""Makes an attention call eagerly in the midst of compiled code, as one operator with a backward of its own."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sdpa_harness.capturing.intercept import Call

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
