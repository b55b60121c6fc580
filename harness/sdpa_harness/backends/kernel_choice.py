"""Applies the environment variables that choose torch's GPU kernels, and refuses one that would have no effect."""

import functools
import os

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_harness.errors import UsageError, one_line
from sdpa_harness.results.records import FLASH_VARIABLE


def uses_ck() -> bool:
    """Returns whether ROCm uses CK. Older releases lack both functions, and some prefer CK in a build without it."""
    preferred = getattr(torch.backends.cuda, "preferred_rocm_fa_library", None)
    is_built = getattr(torch.backends.cuda, "is_ck_sdpa_available", lambda: True)
    return bool(preferred and preferred().name.lower() == "ck" and is_built())


@functools.cache
def activate_chosen_flash(device: torch.device) -> None:
    """Each worker does this once, since torch has no variable of its own for FA3 and FA4."""
    if device.type != "cuda" or not (name := os.environ.get(FLASH_VARIABLE)):
        return
    if not hasattr(torch.nn.attention, "activate_flash_attention_impl"):
        raise UsageError(f"{FLASH_VARIABLE}={name} needs torch 2.10 or later, and this is {torch.__version__}")
    try:
        torch.nn.attention.activate_flash_attention_impl(name)
    except Exception as error:  # It imports another package, which may raise anything.
        raise UsageError(f"{FLASH_VARIABLE}={name} cannot be used here ({one_line(error)})") from None


def require_chosen_kernels(device: torch.device) -> None:
    """Raises UsageError for a choice that this GPU cannot follow. torch would only warn, or raise in every call."""
    if device.type != "cuda":
        return
    if os.environ.get("TORCH_ROCM_FA_PREFER_CK") == "1" and torch.version.hip and not uses_ck():
        raise UsageError(
            "TORCH_ROCM_FA_PREFER_CK=1 asks for CK, but this build of torch has none for this GPU, and would run"
            " AOTriton; unset it, or install a build with CK"
        )
    if name := os.environ.get(FLASH_VARIABLE):
        plain = torch.zeros(1, 2, 128, 64, dtype=torch.float16, device=device)
        try:
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                F.scaled_dot_product_attention(plain, plain, plain)
        except Exception as error:
            raise UsageError(f"{FLASH_VARIABLE}={name} cannot be used here ({one_line(error)})") from None
