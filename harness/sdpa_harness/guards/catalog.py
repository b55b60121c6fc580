"""Lists the built-in guards by name, and where each is meant to act in a model."""

from collections.abc import Callable

import torch
from torch import Tensor

from sdpa_harness.guards import built_in
from sdpa_harness.guards.built_in import Guard

BUILT_IN: dict[str, Guard] = {
    guard.__name__.replace("_", "-"): guard
    for guard in (
        *(built_in.contiguous_qkv, built_in.expand_mask, built_in.align_mask, built_in.repeat_kv),
        *(built_in.align_qkv, built_in.keep_saved_strides),
        *(built_in.cast_mask, built_in.rescue_rows, built_in.fold_scale),
        *(built_in.avoid_cpu, built_in.avoid_efficient, built_in.avoid_flash, built_in.avoid_cudnn),
        built_in.reject_invalid,
    )
}


def _reaches_rocm_efficient(query: Tensor) -> bool:
    return bool(torch.version.hip) and query.is_cuda and built_in.is_enabled("mem_efficient")


def _is_on_npu(query: Tensor) -> bool:
    return query.device.type == "npu"


# Guards that are not listed here act everywhere.
MEANT_FOR: dict[str, Callable[[Tensor], bool]] = {"contiguous-qkv": _reaches_rocm_efficient, "expand-mask": _is_on_npu}


def could_act(guard: object) -> bool:
    """Return whether the guard can act on this build of torch. If none can, a model runs as it does unguarded."""
    if guard == "contiguous-qkv":
        return bool(torch.version.hip)
    return guard != "expand-mask" or hasattr(torch, "npu")
