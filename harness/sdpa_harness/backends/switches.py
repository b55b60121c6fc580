"""torch's process-wide switches, which a user's kernel shares with every other backend in its worker."""

import torch

_KERNELS = ("math", "flash", "mem_efficient", "cudnn")
_AT_START = {kernel: getattr(torch.backends.cuda, f"{kernel}_sdp_enabled")() for kernel in _KERNELS}


def restore_switches() -> None:
    torch.set_grad_enabled(True)
    for kernel, enabled in _AT_START.items():
        getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(enabled)
