"""ModernBERT, and a workaround for ROCm that replaces the `forward` of its attention modules. It needs transformers 5.

sdpa-harness run --model examples.modernbert:encoder --patch examples.modernbert:install_layout_guard
"""

import functools

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer
from transformers.models.modernbert.modeling_modernbert import ModernBertAttention, apply_rotary_pos_emb

NAME = "answerdotai/ModernBERT-base"
# This makes about 70 tokens. A single tile of keys would hide the fault.
TEXT = "A kernel that steps through the values with the stride of the keys is right for the first tile alone. " * 3


def encoder(device):
    model = AutoModel.from_pretrained(NAME, attn_implementation="sdpa").to(device)
    return model, AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").to(device)


def install_layout_guard(model, force=False):
    """Gives ROCm's efficient kernel contiguous tensors. Other builds of torch keep the model's own code."""
    if force or (torch.version.hip and torch.backends.cuda.mem_efficient_sdp_enabled()):
        for module in model.modules():
            if isinstance(module, ModernBertAttention):
                module.forward = functools.partial(_forward, module)


def force_layout_guard(model):
    """Lets the guard act where ROCm's kernels run from their source, on any build of torch."""
    install_layout_guard(model, force=True)


def _forward(self, hidden_states, position_embeddings, attention_mask=None, **_):
    # V stays a slice of this projection, while the rotation gives Q and K new memory with a shorter row stride.
    query, key, value = self.Wqkv(hidden_states).unflatten(-1, (3, -1, self.head_dim)).permute(2, 0, 3, 1, 4)
    query, key = apply_rotary_pos_emb(query, key, *position_embeddings)
    dropout = self.attention_dropout if self.training else 0.0
    out = F.scaled_dot_product_attention(
        query.contiguous(), key.contiguous(), value.contiguous(), attention_mask, dropout
    )
    return self.out_drop(self.Wo(out.transpose(1, 2).flatten(2))), None


if __name__ == "__main__":  # For `sdpa-harness capture`.
    model, inputs = encoder("cpu")
    with torch.no_grad():
        model(**inputs)
