"""Builds small instances of transformers' and diffusers' model classes from a problem's axes.

Nothing is downloaded. Like all values, the weights and the inputs depend on the problem alone.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sdpa_cases import masks, noise
from sdpa_cases.problem import Problem
from sdpa_cases.values import torch_dtype

_LAYERS = 2
_VOCABULARY = 100
_SPECIAL_TOKENS = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep", "decoder_start")}
_SPARE_CACHE_ROWS = 14
_LATENT_CHANNELS = 4
_TIMESTEP = 500


class Runnable(NamedTuple):
    model: nn.Module
    forward: Callable[[Any], Tensor]  # This runs the model or its replacement, and drops the padding positions.


def build(problem: Problem, device: torch.device) -> Runnable:
    """Returns the problem's model, ready to run. Raises ImportError if the model's library is missing."""
    runnable: Runnable = getattr(_Builder(problem, device), problem.axis("model"))()
    return runnable


class _Builder:
    """Has a public method for each value of the axis `model`."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self._problem, self._device = problem, device
        self._width = problem.heads * problem.head_dim
        self._mask = None
        if problem.mask != "none":
            padding = Problem(batch=problem.batch, heads=1, q_len=1, kv_len=problem.kv_len, mask=problem.mask)
            self._mask = torch.from_numpy(masks.visible_keys(padding)[:, 0, 0]).long().to(device)

    def modernbert(self) -> Runnable:
        """Builds a ModernBERT with one global layer, and then one with a sliding window."""
        return self._in_one_pass(self._text_model("ModernBert", reference_compile=False, **self._config_sizes()))

    def gpt2(self) -> Runnable:
        """Builds a GPT-2. When it runs without a cache, Q, K and V stay slices of one projection."""
        heads, length = self._problem.heads, self._problem.q_len
        model = self._text_model("GPT2", n_embd=self._width, n_layer=_LAYERS, n_head=heads, n_positions=length)
        return self._in_one_pass(model, use_cache=self._mask is not None)

    def llama(self) -> Runnable:
        return self._in_one_pass(self._llama())

    def llama_decode(self, *, static: bool = False) -> Runnable:
        """Builds a Llama that reads a prompt into its KV cache, and then decodes q_len more tokens."""
        from transformers import DynamicCache, StaticCache

        model, tokens, mask = self._llama(), self._tokens(self._problem.kv_len), self._mask
        prompt, config = self._problem.kv_len - self._problem.q_len, model.config

        def forward(model: Any) -> Tensor:
            # The cache is passed by position, since its name differs between releases.
            cache = StaticCache(config, config.max_position_embeddings) if static else DynamicCache(config=config)
            first = model(tokens[:, :prompt], None if mask is None else mask[:, :prompt], None, cache)[0]
            return self._unpadded(torch.cat([first, model(tokens[:, prompt:], mask, None, cache)[0]], dim=1))

        return Runnable(model, forward)

    def llama_static(self) -> Runnable:
        return self.llama_decode(static=True)

    def t5(self) -> Runnable:
        """Builds a T5 that encodes kv_len tokens and decodes q_len. transformers 4 has no SDPA for it."""
        problem = self._problem
        sizes = {"d_model": self._width, "d_ff": self._width, "d_kv": problem.head_dim, "num_heads": problem.heads}
        model = self._text_model("T5", None, num_layers=_LAYERS, **sizes)
        source, target = self._tokens(problem.kv_len), self._tokens(problem.q_len)
        return Runnable(model, lambda model: model(source, self._mask, decoder_input_ids=target)[0])

    def whisper(self) -> Runnable:
        """Builds a Whisper whose encoder reads kv_len frames and whose decoder reads q_len tokens."""
        problem = self._problem
        each = {"layers": 1, "attention_heads": problem.heads, "ffn_dim": self._width}
        sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in each.items()}
        lengths = {"max_source_positions": problem.kv_len, "max_target_positions": problem.q_len}
        model = self._text_model("Whisper", d_model=self._width, num_mel_bins=8, **lengths, **sizes)
        audio, tokens = self._normal("sound", problem.batch, 8, 2 * problem.kv_len), self._tokens(problem.q_len)
        return Runnable(model, lambda model: model(audio, decoder_input_ids=tokens)[0])

    def unet(self) -> Runnable:
        """Builds a UNet in which q_len pixels attend to each other, and to a prompt of kv_len tokens."""
        import diffusers

        problem = self._problem
        model = diffusers.UNet2DConditionModel(
            down_block_types=("CrossAttnDownBlock2D",),
            mid_block_type="UNetMidBlock2DCrossAttn",
            up_block_types=("UpBlock2D",),
            block_out_channels=(self._width,),
            layers_per_block=1,
            attention_head_dim=problem.heads,  # Despite its name, this is the number of heads.
            cross_attention_dim=self._width,
            norm_num_groups=1,
        )
        self._initialize(model)
        rows = max(count for count in range(1, math.isqrt(problem.q_len) + 1) if problem.q_len % count == 0)
        latent = self._normal("latent", problem.batch, _LATENT_CHANNELS, rows, problem.q_len // rows)
        prompt = self._normal("prompt", problem.batch, problem.kv_len, self._width)
        return Runnable(model, lambda model: model(latent, _TIMESTEP, prompt, encoder_attention_mask=self._mask)[0])

    def dit(self) -> Runnable:
        import diffusers

        problem, side = self._problem, math.isqrt(self._problem.q_len)
        sizes = {"num_attention_heads": problem.heads, "attention_head_dim": problem.head_dim, "num_layers": _LAYERS}
        model = self._initialize(diffusers.DiTTransformer2DModel(sample_size=side, patch_size=1, **sizes))
        latent = self._normal("latent", problem.batch, _LATENT_CHANNELS, side, side)
        timesteps = torch.full((problem.batch,), _TIMESTEP, device=self._device)
        return Runnable(model, lambda model: model(latent, timesteps, self._tokens(1)[:, 0])[0])

    def _text_model(self, family: str, attention: str | None = "sdpa", /, **sizes: Any) -> Any:
        import transformers

        config_class, model_class = getattr(transformers, f"{family}Config"), getattr(transformers, f"{family}Model")
        config = config_class(vocab_size=_VOCABULARY, attn_implementation=attention, **_SPECIAL_TOKENS, **sizes)
        return self._initialize(model_class(config))

    def _config_sizes(self) -> dict[str, int]:
        return {
            "hidden_size": self._width,
            "intermediate_size": self._width,
            "num_hidden_layers": _LAYERS,
            "num_attention_heads": self._problem.heads,
            "max_position_embeddings": self._problem.kv_len + _SPARE_CACHE_ROWS,
        }

    def _llama(self) -> Any:
        return self._text_model("Llama", num_key_value_heads=self._problem.kv_heads, **self._config_sizes())

    def _in_one_pass(self, model: Any, **options: Any) -> Runnable:
        tokens = self._tokens(self._problem.q_len)
        return Runnable(model, lambda model: self._unpadded(model(tokens, attention_mask=self._mask, **options)[0]))

    def _normal(self, name: str, *shape: int) -> Tensor:
        numbers = torch.from_numpy(noise.normal(name, self._problem.seed, shape))
        return numbers.float().to(self._device, torch_dtype(self._problem.dtype))

    def _tokens(self, length: int) -> Tensor:
        uniform = noise.uniform("tokens", self._problem.seed, (self._problem.batch, length))
        return (1 + torch.from_numpy(uniform) * (_VOCABULARY - 1)).long().to(self._device)

    def _unpadded(self, by_token: Tensor) -> Tensor:
        """Drops the padding positions from an output that covers the last tokens of each sequence."""
        return by_token if self._mask is None else by_token[self._mask[:, -by_token.shape[1] :].bool()]

    def _initialize(self, model: nn.Module) -> nn.Module:
        """Gives the model weights that keep activations near 1. With default weights, attention barely matters."""
        nn.Module.to(model, self._device, torch_dtype(self._problem.dtype))  # diffusers' own `to` warns of any cast.
        for name, parameter in model.named_parameters():
            normal = self._normal(name, *parameter.shape)
            if parameter.dim() > 1:
                parameter.data = normal * (parameter[0].numel() ** -0.5)
            else:
                parameter.data = normal / 8 + (0 if name.endswith("bias") else 1)
        return model.eval()
