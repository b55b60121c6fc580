"""Importing this module replaces torch's CUDA kernels and graphs with the stand-in's."""

import atexit
import time
import warnings
from pathlib import Path

import torch
from torch._C._dynamo import eval_frame

from stand_in import attention, graphs, operators

LIBRARY = torch.library.Library("aten", "IMPL")  # The kernels stay registered for as long as this lives.


def hidden_from_dynamo(kernel):
    """A real kernel has no Python frames to compile. Unlike torch.compiler.disable, this does not import Dynamo."""

    def run(*args, **kwargs):
        return kernel(*args, **kwargs)

    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(run.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return run


@atexit.register
def let_autograd_finish():
    """Its thread frees Python objects after a backward has returned, and aborts the process if Python has shut down."""
    idle_readings = 0
    while idle_readings < 3:  # A thread that waits for the GIL looks idle too.
        threads = [text for text in map(_status, Path("/proc/self/task").iterdir()) if "(pt_autograd" in text]
        if not threads:
            return
        time.sleep(0.01)
        idle_readings = 0 if any(") R " in text for text in threads) else idle_readings + 1


def _status(thread):
    try:
        return (thread / "stat").read_text()
    except OSError:  # The thread has ended.
        return ""


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # torch warns that its kernels are overridden.
    for op, kernel in (operators.kernels() | attention.kernels()).items():
        LIBRARY.impl(op, hidden_from_dynamo(kernel), "CUDA", allow_override=True)

torch.library._impls.clear()  # They stand for C++ kernels, which FA3 and FA4 may override.
torch.cuda.CUDAGraph, torch.cuda.graph = graphs.Graph, graphs.capture
torch.cuda.is_current_stream_capturing = graphs.is_capturing
torch.backends.cudnn.enabled = False  # This is for convolutions. SDPA does not look at it.
