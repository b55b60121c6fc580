"""Builds the models that come from the diffusers library."""

import math

import diffusers
import torch

from sdpa_cases.models.setting import LAYERS, Runnable, Setting

_CHANNELS = 4
_TIMESTEP = 500


def unet(setting: Setting) -> Runnable:
    """Builds a UNet in which q_len pixels attend to each other, and to a prompt of kv_len tokens."""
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
