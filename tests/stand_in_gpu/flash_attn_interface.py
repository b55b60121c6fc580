"""Stands in for FA3's package: the forward that torch calls once FA3 is active. It notes each process that runs it."""

import os
from pathlib import Path

import torch
from stand_in import device
from stand_in.arithmetic import Flash

_OUT, _SCALE, _CAUSAL = 3, 20, 21  # These are positions among the arguments that follow Q, K and V.


def forward(q, k, v, *rest):
    Path(f"fa3-ran-in-{os.getpid()}").touch()
    if os.environ.get("FAKE_OLD_GPU"):
        raise RuntimeError("FA3 requires compute capability 9.0")
    with device.below_dispatch_modes():
        tensors = (device.on_host(each).transpose(1, 2) for each in (q, k, v))
        out, lse = Flash(*tensors, rest[_SCALE], diagonal=0 if rest[_CAUSAL] else None).forward()
        target = torch.empty_like(q) if rest[_OUT] is None else rest[_OUT]
        device.on_host(target).copy_(out.transpose(1, 2))
        return target, device.copied_to(q.device, lse), None, None


torch.ops.flash_attn_3.fwd, torch.ops.flash_attn_3.bwd = forward, None
