"""Calls a kernel as its author wrote it, from code that has the signature of `F.scaled_dot_product_attention`.

It imports only torch, so that it can be copied beside a reproduction script.
"""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch

_DEFAULTS = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}
_OTHER_NAMES = {"causal": "is_causal", "softmax_scale": "scale", "sm_scale": "scale"}
_FLASH_ATTN_NAMES = {"causal": "is_causal", "softmax_scale": "scale"}


def _function_class(kernel: object) -> Any:
    """Returns the autograd Function whose `apply` the kernel is, or None."""
    owner = getattr(getattr(kernel, "func", kernel), "__self__", None)
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def signature_of(kernel: Callable[..., Any]) -> inspect.Signature:
    """Looks through a module, `Function.apply` and `functools.wraps`. Without a signature, any keyword is accepted."""
    try:
        if function := _function_class(kernel):
            found = inspect.signature(function.forward)
            has_ctx = function.setup_context is torch.autograd.Function.setup_context
            return found.replace(parameters=list(found.parameters.values())[has_ctx:])
        if isinstance(kernel, torch.nn.Module):
            return inspect.signature(kernel.forward)
        outer = inspect.signature(kernel, follow_wrapped=False)
        return inspect.signature(kernel) if takes_any_keyword(outer) else outer
    except (ValueError, TypeError):
        return inspect.signature(lambda *tensors, **options: None)


def takes_any_keyword(signature: inspect.Signature) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())


def renamed_parameters(signature: inspect.Signature, flash_attn: bool) -> dict[str, str]:
    """Maps each parameter that has another name in SDPA to that name."""
    named = signature.parameters
    renamed = {name: ours for name, ours in _OTHER_NAMES.items() if name in named and ours not in named}
    if flash_attn and takes_any_keyword(signature):
        known = {*named, *renamed.values()}
        renamed |= {name: ours for name, ours in _FLASH_ATTN_NAMES.items() if ours not in known}
    return renamed


def with_sdpa_signature(
    kernel: Callable[..., Any], *, bshd: bool = False, flash_attn: bool = False, implied: Collection[str] = ()
) -> Callable[..., Any]:
    """Returns the kernel itself if it has that signature already. It does not get the `implied` keywords."""
    signature = signature_of(kernel)
    named, renamed = signature.parameters, renamed_parameters(signature, flash_attn)
    # These are passed in every call, since they have no default, or may have another than SDPA's.
    always = renamed | {name: name for name in _DEFAULTS if name in named and named[name].default is signature.empty}
    is_positional = bool(_function_class(kernel))
    has_switch = "deterministic" in named or (flash_attn and takes_any_keyword(signature))
    if not (always or bshd or implied or is_positional or has_switch):
        return kernel

    def attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **options: Any) -> Any:
        options |= dict(zip(_DEFAULTS, args, strict=False))
        for name, ours in always.items():
            options[name] = options.pop(ours, _DEFAULTS[ours])
            if ours == "scale" and options[name] is None and (name not in named or named[name].default is not None):
                options[name] = query.shape[-1] ** -0.5
        for name in implied:
            options.pop(name, None)
        is_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
        if has_switch and torch.are_deterministic_algorithms_enabled() and is_strict:
            options["deterministic"] = True
        tensors = [each.transpose(1, 2) if bshd else each for each in (query, key, value)]
        if is_positional:
            bound = signature.bind(*tensors, **options)
            bound.apply_defaults()
            returned = kernel(*bound.args)
        else:
            returned = kernel(*tensors, **options)
        out, *others = returned if isinstance(returned, tuple) and returned else [returned]
        if bshd and isinstance(out, torch.Tensor) and out.dim() == 4:
            out = out.transpose(1, 2)
        return (out, *others) if options.get("return_lse") and others else out

    return attention
