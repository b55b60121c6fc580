"""Lists the paths of nn.MultiheadAttention that make no SDPA call."""

from dataclasses import replace

from sdpa_harness.backends.library import PLAIN_CALLS, LibraryBackend
from sdpa_harness.oracle.conventions import Conventions

_ADAPTER = "sdpa_harness.libraries.pytorch.multi_head_attention"
_CALLS = replace(PLAIN_CALLS, gqa=False, conventions=Conventions(unfused=True))

BACKENDS = [
    LibraryBackend("multi-head", "nn.MultiheadAttention when it returns weights", f"{_ADAPTER}:with_weights", _CALLS),
    LibraryBackend(
        "multi-head-fast",
        "the fast path of nn.MultiheadAttention and nn.TransformerEncoderLayer",
        f"{_ADAPTER}:fast_path",
        replace(_CALLS, gradients=False),
    ),
]
