"""Builds the models that come from the transformers library."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from sdpa_cases.models.setting import LAYERS, VOCABULARY, Runnable, Setting

_SPECIAL_TOKENS = ("pad", "bos", "eos", "cls", "sep", "decoder_start")
_SPARE_CACHE_ROWS = 14


def _model(setting: Setting, family: str, attention: str | None = "sdpa", /, **sizes: Any) -> Any:
    tokens = {f"{name}_token_id": 0 for name in _SPECIAL_TOKENS}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=VOCABULARY, attn_implementation=attention, **tokens, **sizes
    )
    return setting.prepared(getattr(transformers, f"{family}Model")(config))


def _usual_sizes(setting: Setting) -> dict[str, int]:
    return {
        "hidden_size": setting.width,
        "intermediate_size": setting.width,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": setting.problem.heads,
        "max_position_embeddings": setting.problem.kv_len + _SPARE_CACHE_ROWS,
    }


def _in_one_pass(setting: Setting, model: Any, **options: Any) -> Runnable:
    tokens = setting.tokens(setting.problem.q_len)
    return Runnable(model, lambda: setting.unpadded(model(tokens, attention_mask=setting.padding_mask, **options)[0]))


def modernbert(setting: Setting) -> Runnable:
    """Builds a ModernBERT with one global layer, and then one with a sliding window."""
    return _in_one_pass(setting, _model(setting, "ModernBert", reference_compile=False, **_usual_sizes(setting)))


def gpt2(setting: Setting) -> Runnable:
    """Builds a GPT-2. When it runs without a cache, Q, K and V stay slices of one projection."""
    problem = setting.problem
    model = _model(
        setting, "GPT2", n_embd=setting.width, n_layer=LAYERS, n_head=problem.heads, n_positions=problem.q_len
    )
    return _in_one_pass(setting, model, use_cache=problem.mask != "none")


def _llama(setting: Setting) -> Any:
    return _model(setting, "Llama", num_key_value_heads=setting.problem.kv_heads, **_usual_sizes(setting))


def llama(setting: Setting) -> Runnable:
    return _in_one_pass(setting, _llama(setting))


def _decoding(setting: Setting, new_cache: Callable[[Any], Any]) -> Runnable:
    """Builds a Llama that reads a prompt into its KV cache, and then decodes q_len more tokens."""
    model, tokens, mask = _llama(setting), setting.tokens(setting.problem.kv_len), setting.padding_mask
    prompt = setting.problem.kv_len - setting.problem.q_len

    def run() -> Tensor:
        cache = new_cache(model.config)  # It is passed by position, since its name differs between releases.
        first = model(tokens[:, :prompt], None if mask is None else mask[:, :prompt], None, cache)[0]
        return setting.unpadded(torch.cat([first, model(tokens[:, prompt:], mask, None, cache)[0]], dim=1))

    return Runnable(model, run)


def llama_decode(setting: Setting) -> Runnable:
    return _decoding(setting, lambda config: transformers.DynamicCache(config=config))


def llama_static(setting: Setting) -> Runnable:
    return _decoding(setting, lambda config: transformers.StaticCache(config, config.max_position_embeddings))


def t5(setting: Setting) -> Runnable:
    """Builds a T5 that encodes kv_len tokens and decodes q_len. transformers 4 has no SDPA for it."""
    problem, width = setting.problem, setting.width
    model = _model(
        setting,
        "T5",
        None,
        d_model=width,
        d_ff=width,
        d_kv=problem.head_dim,
        num_heads=problem.heads,
        num_layers=LAYERS,
    )
    source, target = setting.tokens(problem.kv_len), setting.tokens(problem.q_len)
    return Runnable(model, lambda: model(source, setting.padding_mask, decoder_input_ids=target)[0])


def whisper(setting: Setting) -> Runnable:
    """Builds a Whisper whose encoder takes kv_len frames and whose decoder takes q_len tokens."""
    problem = setting.problem
    each = {"layers": 1, "attention_heads": problem.heads, "ffn_dim": setting.width}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in each.items()}
    lengths = {"max_source_positions": problem.kv_len, "max_target_positions": problem.q_len}
    model = _model(setting, "Whisper", d_model=setting.width, num_mel_bins=8, **lengths, **sizes)
    sound, tokens = setting.normal("sound", problem.batch, 8, 2 * problem.kv_len), setting.tokens(problem.q_len)
    return Runnable(model, lambda: model(sound, decoder_input_ids=tokens)[0])
