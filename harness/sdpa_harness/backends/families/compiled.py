"""Lists the backends whose attention torch's compiler generates or rewrites."""

import functools
from dataclasses import replace

from sdpa_harness.backends.library import PLAIN_CALLS, WINDOWS, LibraryBackend

_ADAPTER = "sdpa_harness.libraries.pytorch.compiled_attention"
_FLEX = replace(PLAIN_CALLS, features=(*WINDOWS, "offset", "softcap", "alibi", "sinks", "lse"))
_compiled = functools.partial(LibraryBackend, suites=("compiled",), oldest_torch="2.6")

BACKENDS = [
    _compiled("flex", "flex_attention, compiled", f"{_ADAPTER}:flex", _FLEX),
    _compiled(
        "flex-eager", "flex_attention, not compiled", f"{_ADAPTER}:flex_eager", _FLEX, suites=("compiled", "features")
    ),
    _compiled("compiled", "SDPA under torch.compile", f"{_ADAPTER}:compiled"),
    _compiled(
        "inductor-fused",
        "hand-written attention that Inductor rewrites into SDPA",
        f"{_ADAPTER}:inductor_fused",
        replace(PLAIN_CALLS, masks=("additive",), gqa=False),
    ),
]
