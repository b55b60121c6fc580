"""A pretrained language model in bf16, which generates from prompts of two lengths.

sdpa-harness run --model examples.generation:left_padded --guard none
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M"
PROMPTS = ["Paris is", "A fused attention kernel never stores the whole matrix of scores, because"]


def left_padded(device):
    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left", pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="sdpa", dtype=torch.bfloat16).to(device)
    return model.generate, {**tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device), "max_new_tokens": 6}
