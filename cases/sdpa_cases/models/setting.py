"""Generates a model's weights and inputs. Like all values, they depend on the problem alone."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sdpa_cases.kinds.dense import DenseProblem
from sdpa_cases.operands import masks, noise
from sdpa_cases.operands.values import torch_dtype
from sdpa_cases.problem import Problem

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
