"""The values of a problem's tensors. They depend on the problem alone."""

import functools

import torch

from sdpa_cases import distributions, masks, noise
from sdpa_cases.problem import DTYPES, Problem


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPES.get(name, name))
    return dtype


@functools.lru_cache(maxsize=1)  # the checks of one problem follow each other
def values(problem: Problem) -> dict[str, torch.Tensor]:
    """On the CPU, in the problem's shapes and dtypes. Callers share them, so they must not write to them."""
    return {tensor: _mask(problem) if tensor == "mask" else _dense(problem, tensor) for tensor in problem.tensors}


def _dense(problem: Problem, tensor: str) -> torch.Tensor:
    distinct = distributions.draw(problem, tensor)
    return _rounded(distinct, problem.dtype).expand(problem.shape(tensor))


def _mask(problem: Problem) -> torch.Tensor:
    visible = torch.from_numpy(masks.visible_keys(problem))
    if problem.mask_type == "bool":
        return visible
    bias = _rounded(masks.visible_bias(problem), problem.mask_dtype)
    fill = torch.finfo(bias.dtype).min if problem.mask_fill == "min" else float(problem.mask_fill)
    return bias.masked_fill(~visible, fill)


def _rounded(array: noise.Floats, dtype: str) -> torch.Tensor:
    exact = torch.from_numpy(array)
    # Through float32 on purpose: whether a direct conversion rounds once or twice depends on the build.
    return exact if dtype == "fp64" else exact.float().to(torch_dtype(dtype))
