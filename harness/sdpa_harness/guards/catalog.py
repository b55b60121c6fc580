"""Lists the built-in guards by name, and where each is meant to act in a model."""

from collections.abc import Callable

import torch
from torch import Tensor

from sdpa_harness.guards import dispatch, layout, numerics, saved_tensors
from sdpa_harness.guards.calls import Guard

BUILT_IN: dict[str, Guard] = {
    guard.__name__.replace("_", "-"): guard
    for guard in (
        *(layout.contiguous_qkv, layout.expand_mask, layout.align_mask, layout.repeat_kv),
        *(layout.align_qkv, saved_tensors.keep_saved_strides),
        *(numerics.cast_mask, numerics.rescue_rows, numerics.fold_scale),
        *(dispatch.avoid_cpu, dispatch.avoid_efficient, dispatch.avoid_flash, dispatch.avoid_cudnn),
        dispatch.reject_invalid,
    )
}


def _reaches_rocm_efficient(query: Tensor) -> bool:
    return bool(torch.version.hip) and query.is_cuda and dispatch.is_enabled("mem_efficient")


def _is_on_npu(query: Tensor) -> bool:
    return query.device.type == "npu"


# Guards that are not listed here act everywhere.
MEANT_FOR: dict[str, Callable[[Tensor], bool]] = {"contiguous-qkv": _reaches_rocm_efficient, "expand-mask": _is_on_npu}


def could_act(guard: object) -> bool:
    """Return whether the guard can act on this build of torch. If none can, a model runs as it does unguarded."""
    if guard == "contiguous-qkv":
        return bool(torch.version.hip)
    return guard != "expand-mask" or hasattr(torch, "npu")
