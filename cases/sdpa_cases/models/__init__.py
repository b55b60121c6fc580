"""Builds small instances of real model classes from a case's axes. Nothing is downloaded."""

import importlib

import torch

from sdpa_cases.kinds.model import ModelProblem
from sdpa_cases.models.setting import Runnable, Setting


def build(problem: ModelProblem, device: torch.device) -> Runnable:
    """Returns the problem's model, ready to run. Raises ImportError if the model's library is missing."""
    family = importlib.import_module(f"sdpa_cases.models.{'image' if problem.model in ('unet', 'dit') else 'text'}")
    runnable: Runnable = getattr(family, problem.model)(Setting(problem, device))
    return runnable
