"""A small UNet with a padded prompt, and a workaround for Ascend NPUs that wraps diffusers' attention processor.

A padded prompt gives cross-attention a mask with one row for all queries, which the workaround expands. To learn
whether it is still needed, run this on a machine with torch_npu, at the dtypes and sizes that you ship:

sdpa-harness run --model examples.ascend_mask:unet --patch examples.ascend_mask:install_mask_expansion --backend default

On a CPU, it shows only that the patch changes no result. Name the backend that your own model reaches:

- `default`, if it calls SDPA itself, as this UNet does.
- `diffusers-native`, if it calls `dispatch_attention_fn`, as Flux and LTX do.
- `diffusers-_native_npu`, after `set_attention_backend("_native_npu")`. There diffusers 0.43 expands the row itself.
  It also inverts an additive mask, which the workaround does not fix and a bool mask avoids. That is the known issue
  `diffusers-npu-inverts-additive-masks`.
"""

import functools
from unittest import mock

import torch
import torch.nn.functional as F
from diffusers import UNet2DConditionModel
from diffusers.models.attention_processor import AttnProcessor2_0


def unet(device):
    model = UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        block_out_channels=(64,),
        layers_per_block=1,
        attention_head_dim=2,
        cross_attention_dim=32,
    )
    inputs = {
        "sample": torch.randn(2, 4, 8, 8).to(device, torch.bfloat16),
        "timestep": 500,
        "encoder_hidden_states": torch.randn(2, 12, 32).to(device, torch.bfloat16),
        "encoder_attention_mask": (torch.arange(12) < torch.tensor([[12], [7]])).to(device),
    }
    return model.to(device).bfloat16().eval(), inputs


def install_mask_expansion(model):
    """Expands a mask with one row to all queries. It affects every model and thread, and cannot be undone."""
    process = AttnProcessor2_0.__call__

    @functools.wraps(process)  # diffusers reads the signature, to learn which keywords the processor takes.
    def process_with_expanded_mask(*args, **kwargs):
        expanding = functools.partial(_with_expanded_mask, F.scaled_dot_product_attention)
        with mock.patch.object(F, "scaled_dot_product_attention", expanding):
            return process(*args, **kwargs)

    AttnProcessor2_0.__call__ = process_with_expanded_mask


def _with_expanded_mask(attention, query, key, value, attn_mask=None, *args, **kwargs):
    if attn_mask is not None and attn_mask.dim() > 1 and attn_mask.shape[-2] == 1:
        attn_mask = attn_mask.expand(*attn_mask.shape[:-2], query.shape[-2], -1)
    return attention(query, key, value, attn_mask, *args, **kwargs)
