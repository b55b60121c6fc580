"""Importing this module replaces torch's CUDA kernels and graphs with the stand-in's."""

import warnings

import torch

from stand_in import attention, graphs, operators

LIBRARY = torch.library.Library("aten", "IMPL")  # The kernels stay registered for as long as this lives.

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # torch warns that its kernels are overridden.
    for op, kernel in (operators.kernels() | attention.kernels()).items():
        LIBRARY.impl(op, kernel, "CUDA", allow_override=True)

torch.cuda.CUDAGraph, torch.cuda.graph = graphs.Graph, graphs.capture
torch.cuda.is_current_stream_capturing = graphs.is_capturing
torch.backends.cudnn.enabled = False  # This is for convolutions. SDPA does not look at it.
