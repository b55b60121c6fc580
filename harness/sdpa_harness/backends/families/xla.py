"""Lists the backends for JAX's attention, compiled by XLA itself or handed to cuDNN."""

import functools
from dataclasses import replace

import torch

from sdpa_harness.backends.library import PLAIN_CALLS, WINDOWS, LibraryBackend
from sdpa_harness.oracle.conventions import Conventions

_ADAPTER = "sdpa_harness.libraries.jax.xla_attention"
_SUPPORT = replace(PLAIN_CALLS, gradients=True, features=(*WINDOWS, "prescaled"))


def _why_no_gpu(device: torch.device) -> str | None:
    from sdpa_harness.libraries.jax.xla_attention import has_gpu

    return None if device.type == "cuda" and has_gpu() else f"JAX has no support for {device} here"


_xla = functools.partial(
    LibraryBackend, suites=("compiled",), extra="jax", packages=("jax", "jaxlib"), why_not_on_accelerator=_why_no_gpu
)

BACKENDS = [
    _xla(
        "xla",
        "jax.nn.dot_product_attention",
        f"{_ADAPTER}:xla",
        replace(_SUPPORT, conventions=Conventions(empty_rows="mean")),
    ),
    _xla(
        "xla-cudnn",
        "the same through cuDNN",
        f"{_ADAPTER}:xla_cudnn",
        replace(_SUPPORT, conventions=Conventions(empty_rows="undefined")),
        needs_cuda=True,
    ),
]
