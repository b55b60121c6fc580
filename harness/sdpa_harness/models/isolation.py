"""Keeps what a model or a patch has replaced in torch away from the kernels under test, and from the reference."""

import contextlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F

_ABSENT = object()
# The fork server imports this module, so these are saved before any user's code has run.
_ORIGINALS = [(owner, dict(vars(owner))) for owner in (torch, F, torch.special, torch.linalg, torch.Tensor)]


@contextlib.contextmanager
def original_torch() -> Iterator[None]:
    """Puts torch's own functions back for the block. Otherwise a wrapper of SDPA would act on each call twice."""
    with contextlib.ExitStack() as stack:
        for owner, originals in _ORIGINALS:
            replaced = [name for name, now in vars(owner).items() if now is not originals.get(name, _ABSENT)]
            for name in replaced:
                if str(getattr(vars(owner)[name], "__module__", "")).startswith("sdpa_harness."):
                    continue  # Our own wrapper changes no result, and a model's threads would race to remove it.
                if callable(originals.get(name)):
                    stack.callback(setattr, owner, name, vars(owner)[name])
                    setattr(owner, name, originals[name])
                elif owner is torch.Tensor and name not in originals and hasattr(torch._C.TensorBase, name):
                    stack.callback(setattr, owner, name, vars(owner)[name])
                    delattr(owner, name)
        yield


@contextlib.contextmanager
def compiling(is_allowed: bool) -> Iterator[None]:
    """A model runs eagerly, since a compiled graph hides its calls. A backend inside it may still be compiled."""
    if hasattr(torch.compiler, "set_stance"):
        switch = torch.compiler.set_stance("default" if is_allowed else "force_eager")
    else:  # Stances came with torch 2.6.
        switch = torch._dynamo.config.patch(disable=not is_allowed)
    with switch:
        yield
