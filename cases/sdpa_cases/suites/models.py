"""Generates the suite `models`, whose cases are small transformers and diffusers models."""

from collections.abc import Iterator
from typing import Any

from sdpa_cases.case import Case, grid

# Stride faults need several blocks of keys, so each model has a call with more than 256.
_GQA: dict[str, Any] = {"heads": 4, "kv_heads": 2}
_VARIANTS: list[dict[str, Any]] = [
    {"model": "modernbert", "q_len": 300, "mask": ["none", "padding"]},
    {"model": "llama", "q_len": 270, "mask": ["none", "left_padding"], **_GQA},
    {"model": "llama_decode", "q_len": 1, "kv_len": 270, "mask": ["none", "left_padding"], **_GQA},
    {"model": "llama_decode", "q_len": 4, "kv_len": 270, **_GQA},
    {"model": "llama_static", "q_len": 1, "kv_len": 270, "mask": ["none", "left_padding"], **_GQA},
    {"model": "gpt2", "q_len": 261, "mask": ["none", "left_padding"]},
    {"model": "t5", "q_len": 19, "kv_len": 261, "mask": "padding"},
    {"model": "whisper", "q_len": 19, "kv_len": 275},
    {"model": "unet", "q_len": 288, "kv_len": 77, "mask": "padding"},
    {"model": "dit", "q_len": 289},
]
_TRAINED = (("modernbert", "padding"), ("llama", "none"), ("t5", "padding"))


def models() -> Iterator[Case]:
    """Small transformers and diffusers models, each SDPA call judged. Needs the extra `models`."""
    for variant in _VARIANTS:
        # Flash attention and cuDNN take no fp32.
        for case in grid(**{"heads": 2, "head_dim": 32, "dtype": ["fp32", "fp16"], **variant}):
            yield case
            if (variant["model"], case.problem.mask) in _TRAINED and case.problem.dtype == "fp16":
                yield Case.of(**{**case.axes(), "dtype": "bf16", "grads": "qkv"})
