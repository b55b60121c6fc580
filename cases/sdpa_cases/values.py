"""Generates the values of a problem's tensors. They depend on the problem alone, and never on layout or device.

Each kind of values, such as `large` or `count`, is meant to make one family of kernel faults cause a large error.
docs/cases.md lists the kinds.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sdpa_cases import captured, features, masks, noise
from sdpa_cases.axes import DTYPES
from sdpa_cases.features import CACHE_SCALES, LARGEST_FP8
from sdpa_cases.layouts import first_at_address
from sdpa_cases.noise import Floats
from sdpa_cases.problem import Problem, Shape

Indices = NDArray[np.int64]

ELEMENTS_PER_CHUNK = 2**24
_TABLE_ROWS = 4099
_MASK_TABLE_ROWS = 61
_MASK_TABLE_ITEMS = 4  # The padding patterns repeat after this many batch items.
_NEGATIVE_LOGIT = -120  # exp() of it underflows in float32.
_PICK_GAP = 12  # With the values `pick`, the logit of a query's target key is this far above the next largest.


def _float64_values(problem: Problem, tensor: str) -> Floats:
    """Returns the float64 values of Q, K, V or grad_out, with size 1 along each dim on which they repeat."""
    shape = problem.distinct_shape(tensor)
    normal = noise.normal(tensor, problem.seed, shape)
    match problem.values, tensor:
        case "large", "q" | "k":
            return 3 * normal
        case "negative", "q" | "k":
            shift = math.sqrt(-_NEGATIVE_LOGIT / math.sqrt(problem.head_dim))
            return shift + normal if tensor == "q" else normal / 4 - shift
        case "overflow", "q" | "k":
            return 256 * normal
        case "negative_overflow", "q" | "k":
            return abs(normal) * (256 if tensor == "q" else -256)
        case "wide", "q" | "k" | "v":
            return normal / 2**20 if tensor == "k" else normal * 2**20
        case "offset", "v":
            return 64 + 12 * noise.normal("offset", problem.seed, (*shape[:2], 1, shape[3])) + normal
        case "constant", "q" | "k":  # This is exact in bf16, and one rounding of its logit makes exp() overflow.
            return np.full(shape, 133120.0)
        case "pick" | "pair", "q":
            return (_queries_for_target_keys(problem) / _feature_magnitudes(problem))[tuple(map(slice, shape))]
        case "pick" | "pair", "k":
            keys = _binary_codes(problem, np.arange(shape[2])) * _feature_magnitudes(problem)
            return np.broadcast_to(keys[:, : shape[3]], shape).copy()
        case "count", "q":
            return np.zeros(shape)
        case "count", "v":
            # Key j adds 1 to feature j mod Dv, with alternating signs: the sum is near 0, so one key stands out.
            _, _, key, feature = np.indices(shape)
            return np.where(key % problem.v_dim == feature, 1.0 - 2 * (key // problem.v_dim % 2), 0.0)
    return normal


def _feature_magnitudes(problem: Problem) -> Floats:
    """Returns a magnitude for each feature. Equal magnitudes would all round alike when scaled, unlike a model's."""
    return 1 + noise.uniform("feature", problem.seed, (problem.head_dim,))


def _bit_of_feature(problem: Problem) -> NDArray[np.int_]:
    return np.arange(problem.head_dim) % max(1, (problem.kv_len - 1).bit_length())


def _binary_codes(problem: Problem, keys: NDArray[np.int_]) -> Floats:
    """Returns each key's index in binary, written as +1 and -1 and repeated across the features."""
    return np.asarray(1.0 - 2 * (keys[..., None] >> _bit_of_feature(problem) & 1))


def _queries_for_target_keys(problem: Problem) -> Floats:
    """Returns queries that each match one key's binary code. `pair` leaves out the lowest bit, so two keys tie."""
    span = 2 if problem.values == "pair" else 1
    query = np.arange(problem.batch * problem.heads * problem.q_len).reshape(problem.score_shape[:3])
    if problem.causal:
        # The target alternates between the last visible key and the first hidden one, which must not be picked.
        targets = np.minimum(query % problem.q_len + query % 2, problem.kv_len - 1)
    else:
        # The targets are the ends of the row first, then the edges of ever smaller tiles, then the rest.
        keys = np.arange(0, problem.kv_len, span)
        tile = np.maximum(keys & -keys, (keys + span) & -(keys + span))
        tile[[0, -1]] = 2 * problem.kv_len
        targets = keys[np.argsort(-tile, kind="stable")][query % len(keys)]
    bits = _bit_of_feature(problem)
    strength = _PICK_GAP / 2 * math.sqrt(problem.head_dim) / np.bincount(bits).min()
    return np.asarray(strength * _binary_codes(problem, targets) * (bits >= span - 1))


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPES.get(name, name))
    return dtype


@functools.lru_cache(maxsize=1)  # The checks of one problem run one after another.
def values(problem: Problem) -> dict[str, torch.Tensor]:
    """Returns CPU tensors in the problem's shapes and dtypes. Callers share them, and must not write to them."""
    if problem.data:
        return captured.tensors(problem)
    return {tensor: _with_shared_values(problem, tensor, _generate(problem, tensor)) for tensor in problem.tensors}


def values_on(problem: Problem, device: torch.device) -> dict[str, torch.Tensor]:
    """Returns `values(problem)` on a device. One copy serves all of the problem's layouts and its reference."""
    return values(problem) if device.type == "cpu" else _copies_on(problem, torch.empty(0, device=device).device)


@functools.lru_cache(maxsize=1)
def _copies_on(problem: Problem, device: torch.device) -> dict[str, torch.Tensor]:
    return {name: tensor.to(device, non_blocking=device.type == "cuda") for name, tensor in values(problem).items()}


def _generate(problem: Problem, tensor: str) -> torch.Tensor:
    shape = problem.shape(tensor)
    if 0 in shape:
        return torch.empty(shape, dtype=torch_dtype(problem.dtype_of(tensor)))
    if tensor == "mask":
        return _mask(problem)
    numbers = _rounded(_float64_values(problem, tensor), problem.dtype)
    if problem.axis("fp8_cache") and tensor in CACHE_SCALES:
        scale = CACHE_SCALES[tensor]
        numbers = quantize(numbers, scale).to(numbers.dtype) * scale
    return numbers.expand(shape)


def quantize(tensor: torch.Tensor, scale: float) -> torch.Tensor:
    return (tensor.float() / scale).clamp(-LARGEST_FP8, LARGEST_FP8).to(torch.float8_e4m3fn)


def rotation_tensors(problem: Problem) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the rotary tables of cosines and sines, and each token's row in them."""
    table = features.rotation(problem)
    return _rounded(table.cos, problem.dtype), _rounded(table.sin, problem.dtype), torch.from_numpy(table.positions)


def feature_keywords(problem: Problem) -> dict[str, Any]:
    """Returns the problem's features as the keyword arguments that kernels take, except `Inputs.per_head`."""
    keywords = features.keywords(problem)
    if problem.is_rotated:
        keywords["rotation"] = rotation_tensors(problem)
    return keywords


def _with_shared_values(problem: Problem, tensor: str, content: torch.Tensor) -> torch.Tensor:
    """Makes elements equal where a shared prefix or an overlapping layout stores them once."""
    shared = problem.axis("prefix")
    if shared and tensor in ("k", "v"):
        content = content.clone()
        content[1:, :, :shared] = content[:1, :, :shared]
    if not problem.overlap(tensor):
        return content
    distinct = content[tuple(map(slice, problem.distinct_shape(tensor)))]
    return distinct.flatten()[torch.from_numpy(first_at_address(problem, tensor))].expand(content.shape)


def _mask(problem: Problem) -> torch.Tensor:
    visible = torch.from_numpy(masks.visible_keys(problem))
    if problem.mask_dtype == "bool":
        return visible
    shape = (1, 1, 1, *visible.shape)[-4:]
    numbers = noise.normal("bias", problem.seed, shape) if problem.mask in masks.BIASED_MASKS else np.zeros(shape)
    bias = _rounded(numbers, problem.mask_dtype).view(visible.shape)
    fill = torch.finfo(bias.dtype).min if problem.mask_fill == "min" else float(problem.mask_fill)
    return bias.masked_fill(~visible, fill)


def _rounded(array: noise.Floats, dtype: str) -> torch.Tensor:
    exact = torch.from_numpy(array)
    # The cast goes through float32 on purpose: whether a direct cast rounds once or twice depends on the build.
    return exact if dtype == "fp64" else exact.float().to(torch_dtype(dtype))


class RowTable:
    """The values of a huge tensor. Each row is copied from a small table, chosen by a hash of the row's index.

    So the tensor is filled on its device at the speed of a copy, and any rows can be computed without the rest.
    """

    def __init__(self, problem: Problem, tensor: str, device: str | torch.device = "cpu") -> None:
        self._tensor, self._seed = tensor, problem.seed
        self._shape = (1, 1, *problem.shape(tensor))[-4:]
        small = replace(problem, batch=1, heads=1, kv_heads=1, huge=False, q_len=1, kv_len=1)
        if tensor == "mask":
            rows = min(_MASK_TABLE_ROWS, max(1, ELEMENTS_PER_CHUNK // self._shape[3]))
            small = replace(small, batch=_MASK_TABLE_ITEMS, q_len=rows, kv_len=self._shape[3], mask_shape="bhqk")
        else:
            small = replace(small, q_len=_TABLE_ROWS, kv_len=_TABLE_ROWS)
        table = _generate(small, tensor)
        self._items, _, self._rows, _ = table.shape
        self._table = table.flatten(0, 2).to(device)

    def rows(self, item: Indices, head: Indices, row: Indices) -> torch.Tensor:
        """Returns the rows at these indices, which broadcast together. On a dim of size 1, any index means 0."""
        item, head, row = (index % size for index, size in zip((item, head, row), self._shape, strict=False))
        chosen = noise.bits_at(self._tensor, self._seed, item, head, row) % np.uint64(self._rows)
        chosen_in_item = torch.from_numpy(chosen.astype(np.int64) + item % self._items * self._rows)
        found = self._table.index_select(0, chosen_in_item.flatten().to(self._table.device))
        return found.view(*chosen_in_item.shape, -1)

    def fill(self, view: torch.Tensor) -> None:
        view = view[(None,) * (4 - view.dim())]
        for chunk in chunks(view.shape):
            item, head, row = np.ix_(*(np.arange(part.start, part.stop) for part in chunk))
            view[chunk] = self.rows(item, head, row)


def chunks(shape: Shape, whole_heads: bool = False) -> Iterator[tuple[slice, ...]]:
    """Cuts the first three dims of four, or the first two, into parts that are cheap to copy."""
    dims = 2 if whole_heads else 3
    cuts = []
    for dim, size in enumerate(shape[:dims]):
        step = max(1, ELEMENTS_PER_CHUNK // max(16, math.prod(shape[dim + 1 :])))
        cuts.append([slice(start, min(start + step, size)) for start in range(0, size, step)])
    return itertools.product(*cuts)
