"""The fused attention kernels. torch's real host code checks each call and allocates its outputs, which are then
filled in. cuDNN's host code needs the real library, so it is not run."""

import itertools
import os
import types
from dataclasses import replace

import torch

from stand_in import addressing, device, graphs, traffic
from stand_in.arithmetic import Cudnn, Efficient, Flash
from stand_in.device import on_host

WRONG_KERNELS = os.environ.get("FAKE_WRONG_KERNEL", "").split(",")

_TOP_LEFT, _BOTTOM_RIGHT = 1, 2  # efficient attention's custom_mask_type


def kernels():
    aten = torch.ops.aten
    after_host_code = {
        aten._efficient_attention_forward.default: _efficient_forward,
        aten._efficient_attention_backward.default: _efficient_backward,
        aten._flash_attention_forward.default: _flash_forward,
        aten._flash_attention_backward.default: _flash_backward,
    }
    alone = {
        aten._scaled_dot_product_cudnn_attention.default: _cudnn_forward,
        aten._scaled_dot_product_cudnn_attention_backward.default: _cudnn_backward,
        aten._cudnn_attention_forward.default: _cudnn_varlen_forward,
    }
    found = {op: _kernel(op, fill, torch.library.get_kernel(op, "CUDA")) for op, fill in after_host_code.items()}
    return found | {op: _kernel(op, compute, None) for op, compute in alone.items()}


def _kernel(op, emulation, host_code):
    defaults = {each.name: each.default_value for each in op._schema.arguments}
    cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)

    def kernel(*args, **kwargs):
        device.check_launch()
        call = types.SimpleNamespace(**defaults | dict(zip(defaults, args, strict=False)) | kwargs)
        if not host_code:
            traffic.note_cudnn_call(op, call)
        outputs = host_code.call_boxed(cuda, *args, **kwargs) if host_code else ()
        with device.below_dispatch_modes():
            return emulation(call, *outputs) or outputs

    return kernel


def _efficient_forward(call, out, lse, seed, *_):
    _draw_seed(call, seed)
    addressing.fault_if_misaligned(call.query, call.key, call.value, call.bias)

    def work():
        if call.cu_seqlens_q is None:
            attention = _efficient(call, _qkv(call), seed)
            if not lse.numel() and (bias := addressing.lone_row_bias(attention)) is not None:
                attention = replace(attention, bias=bias, diagonal=None)
            _forward("efficient", attention, _by_head(out), on_host(lse))
            return
        for rows, keys in zip(_spans(call.cu_seqlens_q), _spans(call.cu_seqlens_k), strict=True):
            request = (each[:, :, span] for each, span in zip(_qkv(call), (rows, keys, keys), strict=True))
            _forward("efficient", _efficient(call, request, seed), _by_head(out)[:, :, rows])

    graphs.launch(work)


def _efficient_backward(call, grad_q, grad_k, grad_v, grad_bias):
    if not call.query.numel():
        return
    if not call.logsumexp.numel():  # The real kernel reads through a null pointer here (pytorch#148476).
        device.fault.value = device.ILLEGAL_ADDRESS
        return
    _fault_if_grad_out_is_misaligned(call.grad_out_)

    def work():
        attention, lse = _efficient(call, _qkv(call), call.philox_seed), on_host(call.logsumexp)
        out = addressing.saved_output(_by_head(call.out))
        gradients = attention.backward(_by_head(call.grad_out_), out, lse[..., : call.query.shape[1]])
        _store([*map(_by_head, (grad_q, grad_k, grad_v)), on_host(grad_bias)], gradients)

    graphs.launch(work)


def _efficient(call, tensors, seed):
    q, k, v = tensors
    diagonal = {_TOP_LEFT: 0, _BOTTOM_RIGHT: k.shape[2] - q.shape[2]}.get(call.custom_mask_type)
    return Efficient(q, k, v, call.scale, on_host(call.bias), diagonal, **_dropout(call, seed))


def _flash_forward(call, out, lse, seed, *_):
    _draw_seed(call, seed)
    addressing.fault_if_misaligned(call.query, call.key, call.value)

    def work():
        if call.cum_seq_q is None:
            _forward("flash", _flash(call, _qkv(call), seed), _by_head(out), on_host(lse))
            addressing.write_past_log_sum_exp(_by_head(call.query), _by_head(call.key), lse, call.dropout_p)
            return
        for request, rows in enumerate(_spans(call.cum_seq_q)):
            tensors = (on_host(call.query)[rows], *(_keys_of(call, request, each) for each in (call.key, call.value)))
            q, k, v, target = (each.transpose(0, 1)[None] for each in (*tensors, on_host(out)[rows]))
            if q.numel() and k.numel():
                _forward("flash", _flash(call, (q, k, v), seed), target)
            else:
                target.zero_()

    graphs.launch(work)


def _flash_backward(call, *gradients):
    _fault_if_grad_out_is_misaligned(call.grad_out)

    def work():
        attention = _flash(call, _qkv(call), call.rng_state)
        computed = attention.backward(_by_head(call.grad_out), _by_head(call.out), on_host(call.logsumexp))
        _store(map(_by_head, gradients), computed)

    graphs.launch(work)


def _flash(call, tensors, seed):
    q, k, v = tensors
    diagonal = k.shape[2] - q.shape[2] if call.is_causal or call.window_size_right == 0 else None
    window = None if call.window_size_left in (None, -1) else call.window_size_left
    return Flash(q, k, v, call.scale, None, diagonal, window, **_dropout(call, seed))


def _keys_of(call, request, cache):
    """One request's part of K or V, which is packed or paged. Older releases have no block table."""
    if (table := getattr(call, "block_table", None)) is None:
        keys = on_host(cache)[_spans(call.cum_seq_k)[request]]
    else:
        keys = on_host(cache)[on_host(table)[request].long()].flatten(0, 1)
    return keys if call.seqused_k is None else keys[: int(on_host(call.seqused_k)[request])]


def _cudnn_forward(call):
    q, keys = call.query, call.key.shape[2]
    if keys != call.value.shape[2]:  # torch checks this before it calls cuDNN.
        raise RuntimeError("Key and Value must have the same sequence length")
    out, lse = q.new_empty(*q.shape[:3], call.value.shape[3]), q.new_empty(*q.shape[:3], 1, dtype=torch.float32)
    seed, offset = (q.new_empty((), dtype=torch.int64) for _ in range(2))
    _draw_seed(call, seed)
    if any(map(addressing.has_misaligned_strides, (q, call.key, call.value))):
        device.fault.value = device.MISALIGNED_ADDRESS
    graphs.launch(lambda: _forward("cudnn", _cudnn(call, seed), on_host(out), on_host(lse)[..., 0]))
    return out, lse, None, None, q.shape[2], keys, seed, offset, None


def _cudnn_varlen_forward(call):
    q, seed = call.query, call.query.new_empty((), dtype=torch.int64)
    out, lse = q.new_empty(*q.shape[:2], call.value.shape[2]), q.new_empty(q.shape[1], len(q), dtype=torch.float32)

    def work():
        for rows, keys in zip(_spans(call.cum_seq_q), _spans(call.cum_seq_k), strict=True):
            parts = {"query": q[rows], "key": call.key[keys], "value": call.value[keys]}
            request = vars(call) | {name: each.transpose(0, 1)[None] for name, each in parts.items()}
            _forward("cudnn", _cudnn(types.SimpleNamespace(**request), seed), _by_head(out[None, rows]))

    graphs.launch(work)
    return out, lse, call.cum_seq_q, call.cum_seq_k, call.max_q, call.max_k, seed, seed.clone(), None


def _cudnn_backward(call):
    gradients = tuple(each.new_empty(each.shape) for each in (call.query, call.key, call.value))

    def work():
        grad_out, out, lse = on_host((call.grad_out, call.out, call.logsumexp))
        grad_out = addressing.cudnn_grad_out(grad_out)
        _store(on_host(gradients), _cudnn(call, call.philox_seed).backward(grad_out, out, lse[..., 0]))

    graphs.launch(work)
    return gradients


def _cudnn(call, seed):
    q, k, v = map(addressing.rounded_down, on_host((call.query, call.key, call.value)))
    bias = addressing.cudnn_bias(on_host(call.attn_bias), q.dtype)
    return Cudnn(q, k, v, call.scale, bias, 0 if call.is_causal else None, **_dropout(call, seed))


def _forward(kernel, attention, out, lse=None):
    values, log_sums = attention.forward()
    out.copy_(values * 1.03 if kernel in WRONG_KERNELS else values)
    if lse is not None and lse.numel():
        lse[..., : out.shape[2]] = log_sums


def _store(targets, gradients):
    for target, gradient in zip(targets, gradients, strict=False):
        if target is not None:
            target.copy_(gradient)


def _by_head(tensor):
    """The inner operators have tokens before heads."""
    return on_host(tensor).transpose(1, 2)


def _qkv(call):
    return [_by_head(each) for each in (call.query, call.key, call.value)]


def _spans(starts):
    return [slice(*ends) for ends in itertools.pairwise(on_host(starts).tolist())]


def _draw_seed(call, state):
    """The backward finds it in the tensor in which the real kernel keeps its generator's state."""
    if call.dropout_p:
        on_host(state).view(torch.int64).view(-1)[0] = device.next_seed()


def _dropout(call, state):
    if not call.dropout_p:
        return {}
    return {"dropout": call.dropout_p, "seed": int(on_host(state).view(torch.int64).view(-1)[0])}


def _fault_if_grad_out_is_misaligned(grad_out):
    """The host code copies it unless it is contiguous."""
    if grad_out.is_contiguous():
        addressing.fault_if_misaligned(grad_out)
