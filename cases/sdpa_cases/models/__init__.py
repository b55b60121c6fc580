"""Generates a model's weights and inputs. Like all values, they depend on the problem alone.

Builds the models that come from the transformers library.

Builds the models that come from the diffusers library.

Builds small instances of real model classes from a case's axes. Nothing is downloaded.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sdpa_cases import masks, noise
from sdpa_cases.kinds import ModelProblem
from sdpa_cases.problem import DenseProblem, Problem
from sdpa_cases.values import torch_dtype

LAYERS = 2
VOCABULARY = 100


@dataclass(frozen=True)
class Runnable:
    model: nn.Module
    run: Callable[[], Tensor]  # It returns the output without its padding positions.


class Setting:
    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.problem, self.device = problem, device
        self.width = problem.heads * problem.head_dim
        padding = DenseProblem(batch=problem.batch, heads=1, q_len=1, kv_len=problem.kv_len, mask=problem.mask)
        keys = masks.visible_keys(padding) if problem.mask != "none" else None
        self.padding_mask = None if keys is None else torch.from_numpy(keys[:, 0, 0]).long().to(device)

    def normal(self, name: str, *shape: int) -> Tensor:
        drawn = torch.from_numpy(noise.normal(name, self.problem.seed, shape))
        return drawn.float().to(self.device, torch_dtype(self.problem.dtype))

    def tokens(self, length: int) -> Tensor:
        drawn = noise.uniform("tokens", self.problem.seed, (self.problem.batch, length))
        return (1 + torch.from_numpy(drawn) * (VOCABULARY - 1)).long().to(self.device)

    def unpadded(self, by_token: Tensor) -> Tensor:
        """Drops the padding positions from an output that covers the last tokens of each sequence."""
        return by_token if self.padding_mask is None else by_token[self.padding_mask[:, -by_token.shape[1] :].bool()]

    def prepared(self, model: nn.Module) -> nn.Module:
        """Gives the model weights that keep activations near 1. With the libraries' own, attention barely counts."""
        nn.Module.to(model, self.device, torch_dtype(self.problem.dtype))  # diffusers' own `to` warns of any cast.
        for name, parameter in model.named_parameters():
            drawn = self.normal(name, *parameter.shape)
            if parameter.dim() > 1:
                parameter.data = drawn * (parameter[0].numel() ** -0.5)
            else:
                parameter.data = drawn / 8 + (not name.endswith("bias"))
        return model.eval()


_SPECIAL_TOKENS = ("pad", "bos", "eos", "cls", "sep", "decoder_start")
_SPARE_CACHE_ROWS = 14


def _model(setting: Setting, family: str, attention: str | None = "sdpa", /, **sizes: Any) -> Any:
    import transformers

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
    import transformers

    return _decoding(setting, lambda config: transformers.DynamicCache(config=config))


def llama_static(setting: Setting) -> Runnable:
    import transformers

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


_CHANNELS = 4
_TIMESTEP = 500


def unet(setting: Setting) -> Runnable:
    """Builds a UNet in which q_len pixels attend to each other, and to a prompt of kv_len tokens."""
    import diffusers

    problem = setting.problem
    model = setting.prepared(
        diffusers.UNet2DConditionModel(
            down_block_types=("CrossAttnDownBlock2D",),
            mid_block_type="UNetMidBlock2DCrossAttn",
            up_block_types=("UpBlock2D",),
            block_out_channels=(setting.width,),
            layers_per_block=1,
            attention_head_dim=problem.heads,  # Despite its name, this is the number of heads.
            cross_attention_dim=setting.width,
            norm_num_groups=1,
        )
    )
    rows = max(count for count in range(1, math.isqrt(problem.q_len) + 1) if problem.q_len % count == 0)
    latent = setting.normal("latent", problem.batch, _CHANNELS, rows, problem.q_len // rows)
    prompt = setting.normal("prompt", problem.batch, problem.kv_len, setting.width)
    return Runnable(model, lambda: model(latent, _TIMESTEP, prompt, encoder_attention_mask=setting.padding_mask)[0])


def dit(setting: Setting) -> Runnable:
    import diffusers

    problem, side = setting.problem, math.isqrt(setting.problem.q_len)
    model = setting.prepared(
        diffusers.DiTTransformer2DModel(
            num_attention_heads=problem.heads,
            attention_head_dim=problem.head_dim,
            num_layers=LAYERS,
            sample_size=side,
            patch_size=1,
        )
    )
    latent = setting.normal("latent", problem.batch, _CHANNELS, side, side)
    timesteps = torch.full((problem.batch,), _TIMESTEP, device=setting.device)
    return Runnable(model, lambda: model(latent, timesteps, setting.tokens(1)[:, 0])[0])


def build(problem: ModelProblem, device: torch.device) -> Runnable:
    """Returns the problem's model, ready to run. Raises ImportError if the model's library is missing."""
    runnable: Runnable = globals()[problem.model](Setting(problem, device))
    return runnable
