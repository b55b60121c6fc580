"""Where the fused kernels read and write other memory than they should. The README gives the ground for each."""

import math
import os

import torch

from stand_in import device

_ALIGNMENT = 16  # The kernels load this many bytes at a time.
_BEFORE_2_14 = torch.__version__ < "2.14"


def has_misaligned_strides(tensor):
    strides = (stride for stride, size in zip(tensor.stride()[:-1], tensor.shape, strict=False) if size > 1)
    return tensor.numel() > 0 and any(stride * tensor.element_size() % _ALIGNMENT for stride in strides)


def fault_if_misaligned(*tensors):
    for tensor in tensors:
        if tensor is not None and (tensor.data_ptr() % _ALIGNMENT or has_misaligned_strides(tensor)):
            device.fault.value = device.MISALIGNED_ADDRESS


def rounded_down(tensor):
    """The view that a kernel gets if it ignores the low bits of an address."""
    excess = tensor.data_ptr() % _ALIGNMENT // tensor.element_size()
    return tensor.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() - excess)


def with_strides(tensor, strides):
    """The tensor's memory, read with other strides. Zeros stand for whatever lies behind its storage."""
    memory = tensor.new_empty(0).set_(tensor.untyped_storage())[tensor.storage_offset() :]
    reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    return torch.cat([memory, memory.new_zeros(max(0, reach - len(memory)))]).as_strided(tensor.shape, strides)


def saved_output(out):
    """Efficient attention's half-precision backward takes the output's rows to lie heads * Dv apart."""
    batch, head, row, feature = out.stride()
    assumed = out.shape[1] * out.shape[3]
    return out if out.dtype == torch.float32 or row == assumed else with_strides(out, (batch, head, assumed, feature))


def cudnn_grad_out(grad_out):
    """From 2.14, torch gives cuDNN an aligned one."""
    return rounded_down(grad_out) if _BEFORE_2_14 and grad_out.stride(-1) == 1 else grad_out


def cudnn_bias(bias, dtype):
    """Before 2.14, torch tells cuDNN that any mask has Q's dtype."""
    if bias is None or bias.dtype == dtype or not _BEFORE_2_14:
        return bias
    address = bias.storage_offset() * bias.element_size() // dtype.itemsize
    return torch.empty(0, dtype=dtype).set_(bias.untyped_storage(), address, bias.shape, bias.stride())


def lone_row_bias(attention):
    """The bias that efficient attention really applies before 2.14 if no gradient is needed, or None if it is right.

    Where K and V are shared by the heads, a tile with one row takes the heads for its rows. It drops the causal mask,
    and steps to its row of the bias with the stride of the heads.
    """
    q, k, v, bias = attention.q, attention.k, attention.v, attention.bias
    rows, keys, tile = q.shape[2], k.shape[2], 64 if max(q.shape[3], v.shape[3]) <= 128 else 32
    if not (_BEFORE_2_14 and rows % tile == 1 and k.stride(1) == v.stride(1) == 0):
        return None
    applied = torch.zeros(*q.shape[:3], keys)
    if bias is not None:
        applied += bias
        applied[:, :, -1] = with_strides(bias, (*bias.stride()[:2], bias.stride(1), 1))[:, :, -1]
    if attention.diagonal is not None:
        last_visible = torch.arange(rows) + attention.diagonal
        last_visible[-1] += tile - 1
        applied.masked_fill_(torch.arange(keys) > last_visible[:, None], -math.inf)
    return applied


def write_past_log_sum_exp(q, k, lse, dropout):
    """Where flash attention splits the keys, it stores whole tiles of the log-sum-exp.

    The allocator's rounding absorbs that, so only a memory checker notices.
    """
    batch, heads, rows, head_dim = q.shape
    key_tile = 256 if head_dim <= 64 else 128 if head_dim <= 128 else 64
    processors = torch.cuda.get_device_properties().multi_processor_count
    if dropout or k.shape[2] <= key_tile or batch * heads * math.ceil(rows / 64) >= 1.6 * processors:
        return
    compiled = next(size for size in (32, 64, 96, 128, 192, 256) if size >= head_dim)
    tile = 4 if compiled % 128 == 0 else 8 if compiled % 64 == 0 else 16
    if lse.numel() % tile and os.environ.get("FAKE_MEMCHECK"):
        device.fault.value = device.LAUNCH_FAILURE
