"""Defines functions whose source is copied into scripts that reproduce a failure. They may use nothing but torch."""

import torch
from torch import Tensor

from sdpa_cases.tensors import MARGIN


def place(buffer: Tensor, values: Tensor, strides: tuple[int, ...], offset: int = 0) -> Tensor:
    """Writes the values into the buffer with these strides, and returns the view of them."""
    addresses = torch.arange(len(buffer)).as_strided(values.shape, strides, MARGIN + offset)
    buffer[addresses] = values.to(buffer)
    return buffer.as_strided(values.shape, strides, MARGIN + offset).detach()


def snapshot(*tensors: Tensor) -> list[object]:
    """Returns each tensor's strides and every byte of its storage."""
    return [(x.stride(), x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()).tolist()) for x in tensors]


def widen(tensor: Tensor) -> Tensor:
    return tensor.cpu().double().clone()


def rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, *, interleaved: bool) -> None:
    """Applies a rotary embedding in place. `positions` holds each token's row in the tables."""
    cos, sin = (table[positions[:, None, : x.shape[2]]].cpu().double() for table in (cos, sin))
    features = x[..., : 2 * cos.shape[-1]]
    first, second = (features[..., 0::2], features[..., 1::2]) if interleaved else features.chunk(2, -1)
    first[:], second[:] = cos * first - sin * second, sin * first + cos * second


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    group: int = 1,  # This many query heads share a KV head.
    mask: Tensor | None = None,
    offset: int | Tensor = 0,  # This is the position of the first query among the keys.
    left: float = torch.inf,  # A query sees this many keys before its position,
    right: float = torch.inf,  # and this many after it. With a causal mask, `right` is 0.
    length: float | Tensor = torch.inf,  # The keys from here on are padding.
    softcap: float = 0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_factor: float | Tensor = 1,
    empty_rows: str = "zeros",  # A row that sees no key gives zeros, or the "mean" of V.
) -> dict[str, Tensor]:
    """Returns plain attention's output, its log-sum-exp, and its scores at each stage."""
    if group > 1:
        k, v = k.repeat_interleave(group, -3), v.repeat_interleave(group, -3)
    raw = q @ k.mT * scale
    scores = capped = softcap * torch.tanh(raw / softcap) if softcap else raw
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    key = torch.arange(k.shape[-2])
    ahead = key - torch.arange(q.shape[-2])[:, None] - offset
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * ahead.abs()
    scores = masked = scores.masked_fill((ahead < -left) | (ahead > right) | (key >= length), -torch.inf)
    if sinks is not None:  # A sink is one more score, with no value.
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(is_empty, 0).softmax(-1)[..., : len(key)]
    if empty_rows != "mean":
        weights = weights.masked_fill(is_empty, 0)
    out = (weights * dropout_factor) @ v
    return {"raw": raw, "capped": capped, "masked": masked, "weights": weights, "lse": scores.logsumexp(-1), "out": out}
