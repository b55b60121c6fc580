"""Describes the kernels behind the entries of transformers' AttentionInterface."""

from dataclasses import replace
from types import ModuleType

from sdpa_harness.backends.spec import Support
from sdpa_harness.libraries.registries import FLASH, Kernel, Registry, support_with


def _with_features(support: Support, adapter: ModuleType, entry: str) -> Support:
    features, keywords = ["and_causal"], adapter.keywords(entry)
    for keyword, axes in {"sliding_window": ["left", "right"], "softcap": ["softcap"], "s_aux": ["sinks"]}.items():
        if keyword in keywords:
            features += axes
    return replace(support, features=tuple(features))


_BOTTOM_RIGHT = support_with(causal="bottom_right")
_EAGER = support_with(causal="bottom_right", empty_rows="undefined", unfused=True)
_KERNELS = {
    "sdpa": Kernel("torch's own choice", _BOTTOM_RIGHT, sdpa="default"),
    "flex_attention": Kernel("flex_attention, compiled", _BOTTOM_RIGHT, label="flex"),
    "flash_attention_2": replace(FLASH, is_flash_attn=True),
    r"flash_attention_\d": FLASH,
    r"paged\|eager": Kernel("continuous batching's unfused attention", replace(_EAGER, gradients=False, dropout=False)),
    ".*": Kernel("", _BOTTOM_RIGHT),
}
REGISTRY = Registry("transformers", _KERNELS, _with_features)
