"""Calls an entry of transformers' AttentionInterface as a model's layer does, with the mask that the model would get.

The queries are the last tokens, as they are after a cache, so causality and windows align at the bottom right.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import masking_utils, modeling_flash_attention_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from sdpa_harness.libraries import refusals

PAGED_EAGER = "paged|eager"


def entries() -> dict[str, Callable[..., Any]]:
    return dict(ALL_ATTENTION_FUNCTIONS)


def why_unusable(entry: str, device: torch.device) -> str | None:
    """Asks transformers whether the entry's package is installed. Otherwise a model would download another kernel."""
    if "paged" in entry and entry != PAGED_EAGER:
        return "needs the paged cache of continuous batching"
    if version := re.fullmatch(r"flash_attention_(\d)", entry):
        installed = getattr(transformers.utils, f"is_flash_attn_{version[1]}_available", lambda: True)()
        if not (installed or (device.type == "npu" and version[1] == "2")):
            return f"needs the package of FlashAttention {version[1]}"
        try:  # transformers looks only at a package's metadata, which is there without its compiled kernels too.
            modeling_flash_attention_utils.lazy_import_flash_attention(entry)
        except (ImportError, OSError) as error:
            return f"FlashAttention {version[1]} cannot be imported ({error})"
    return None


def keywords(entry: str) -> set[str]:
    """Returns which of `sliding_window`, `softcap`, `s_aux` and other keywords the entry has a way to honour."""
    named = set(inspect.signature(ALL_ATTENTION_FUNCTIONS[entry]).parameters)
    if _mask_maker(entry):
        named.add("sliding_window")
    if entry == PAGED_EAGER:
        named.add("s_aux")
    return named


def _mask_maker(entry: str) -> Any:
    """Returns the entry's mask function, or None. Continuous batching builds masks in eager attention's format."""
    return masking_utils.ALL_MASK_ATTENTION_FUNCTIONS.get("eager" if entry == PAGED_EAGER else entry)


class _Layer(torch.nn.Module):
    """Has the attributes that attention functions read from a model's attention module."""

    def __init__(self, entry: str, query: Tensor, key: Tensor, is_causal: bool, sinks: Tensor | None) -> None:
        super().__init__()
        self.config = transformers.PretrainedConfig()
        self.config._attn_implementation = entry
        self.num_key_value_groups = query.shape[1] // key.shape[1]
        self.is_causal, self.layer_idx = is_causal, 0
        if sinks is not None:
            self.sinks = sinks


def _make_mask(layer: _Layer, query: Tensor, keys: int, window: int | None, visible: Tensor | None, **more: Any) -> Any:
    """Builds a mask with the entry's mask function, from causality, the window and a pattern of visible keys."""
    batch, _, rows, _ = query.shape
    rules = [masking_utils.causal_mask_function] if layer.is_causal else []
    if window:
        rules.append(lambda item, head, row, column: abs(row - column) < window)
    if visible is not None:
        shown = visible.expand(batch, 1, rows, keys)[:, 0]
        rules.append(lambda item, head, row, column: shown[item, row - (keys - rows), column])
    make = _mask_maker(layer.config._attn_implementation)
    if make is None or not (rules or more):
        return None
    named = inspect.signature(make).parameters
    if "cache_position" in named and "q_length" not in named:
        more["cache_position"] = torch.arange(keys - rows, keys, device=query.device)
    else:
        more |= {"q_length": rows, "q_offset": keys - rows, "device": query.device}
    return make(
        batch_size=batch,
        kv_length=keys,
        kv_offset=0,
        mask_function=masking_utils.and_masks(*rules),
        allow_is_causal_skip=layer.is_causal and visible is None,
        local_size=window,
        dtype=query.dtype,
        config=layer.config,
        **more,
    )


def _as_padding(layer: _Layer, mask: Tensor, query: Tensor, keys: int, window: int | None) -> Tensor:
    """Returns the (batch, keys) padding mask that means the same as a bool mask, and makes the layer causal if needed.

    Flash attention also drops padding tokens from the queries, so the bool mask must hide all keys from them.
    """
    batch, _, rows, _ = query.shape
    if mask.dtype == torch.bool and not window:
        lower = torch.ones(rows, keys, dtype=torch.bool, device=mask.device).tril(keys - rows)
        wanted = (mask & lower if layer.is_causal else mask).expand(batch, -1, rows, keys)
        tokens = wanted.any(2).any(1)
        for is_causal in (False, True):
            implied = tokens[:, None, None, :] & (lower if is_causal else True)
            if rows == keys or (is_causal and 1 < rows < keys):
                implied = implied & tokens[:, None, -rows:, None]
            if bool((wanted == implied).all()):
                layer.is_causal = is_causal
                return tokens
    raise NotImplementedError("flash attention takes only a bool mask of padding tokens, which see no key themselves")


def _mask_arguments(layer: _Layer, mask: Tensor | None, query: Tensor, keys: int, window: int | None) -> dict[str, Any]:
    entry = layer.config._attn_implementation
    make = _mask_maker(entry)
    if mask is None:
        return {"attention_mask": _make_mask(layer, query, keys, window, None)}
    mask = mask[(None,) * (4 - mask.dim())]  # Models hand a mask on to their layers only if it is 4-D.
    if make is masking_utils.flash_attention_mask:
        tokens = _as_padding(layer, mask, query, keys, window)
        return {"attention_mask": _make_mask(layer, query, keys, window, None, attention_mask=tokens)}
    is_only_mask, is_bool = not (layer.is_causal or window), mask.dtype == torch.bool
    if is_only_mask and (make is masking_utils.sdpa_mask or (make is masking_utils.eager_mask and not is_bool)):
        return {"attention_mask": mask}  # It has the entry's form already, and keeps its strides.
    full = mask.expand(len(query), -1, query.shape[2], keys)
    if is_bool and make and mask.shape[1] == 1:
        return {"attention_mask": _make_mask(layer, query, keys, window, mask)}
    if not is_bool and "position_bias" in keywords(entry) and (mask.shape[1] > 1 or not is_only_mask):
        # sdpa fills the keys that its mask hides with finfo.min, so the bias of a visible key must lie above that.
        if make is masking_utils.sdpa_mask and bool((mask <= torch.finfo(query.dtype).min).any()):
            raise NotImplementedError("a position bias hides no key, and an additive mask replaces a window")
        bias = full.expand(-1, query.shape[1], -1, -1)
        return {"attention_mask": _make_mask(layer, query, keys, window, None), "position_bias": bias}
    if not is_bool and is_only_mask and mask.shape[1] == 1:
        return {"attention_mask": full}
    if is_bool and not make:
        raise NotImplementedError(f"AttentionMaskInterface has no {entry}, so models give it no mask")
    if is_bool or is_only_mask:
        raise NotImplementedError("transformers' masks are the same for all heads")
    raise NotImplementedError("an additive mask replaces causality and windows")


def attention(query: Tensor, key: Tensor, value: Tensor, *, entry: str, **options: Any) -> Tensor:
    left, right = options.get("window_size", (-1, -1))
    is_causal = options.get("is_causal") or right == 0
    if not is_causal and left != right:
        raise NotImplementedError("a sliding window is causal, or the same on both sides")
    window = None if left < 0 else left + 1  # transformers counts the query's own position too.
    sinks = options["sinks"].to(query.dtype) if "sinks" in options else None  # Sinks have the model's dtype.
    dropout_p, scale = options.get("dropout_p", 0.0), options.get("scale")
    layer = _Layer(entry, query, key, is_causal, sinks).train(dropout_p > 0)
    features = {"sliding_window": window, "softcap": options.get("softcap"), "s_aux": sinks}
    masks = _mask_arguments(layer, options.get("attn_mask"), query, key.shape[2], window)
    # torch's SDPA rejects unsupported calls before it runs a kernel, so whatever its kernels raise is a real error.
    with refusals.declining("transformers", *(() if entry == "sdpa" else refusals.BEHIND_REGISTRIES)):
        out: Tensor = ALL_ATTENTION_FUNCTIONS[entry](
            layer,
            query,
            key,
            value,
            masks.pop("attention_mask"),
            dropout=dropout_p,
            scaling=query.shape[-1] ** -0.5 if scale is None else scale,
            **masks,
            **{name: given for name, given in features.items() if given is not None},
        )[0]
    return out.transpose(1, 2)
