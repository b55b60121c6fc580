# STUB
from sdpa_harness.guards.scope import (
    _ATTENTION_CLASS,
    _TORCH_OWN,
    Handle,
    _calls_attention,
    _installed_on,
    _is_ours,
    _mentions_sdpa,
    _parts,
    _set,
    install,
    uninstall,
)

__all__ = [
    "_ATTENTION_CLASS",
    "_TORCH_OWN",
    "Handle",
    "_calls_attention",
    "_installed_on",
    "_is_ours",
    "_mentions_sdpa",
    "_parts",
    "_set",
    "install",
    "uninstall",
]
