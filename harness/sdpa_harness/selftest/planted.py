"""Lists the self-test's planted faults, which are kernels with a deliberate bug, and exposes each as a backend.

triggers.toml lists their names. The fault `masks/empty-rows-give-nan` is the class `EmptyRowsGiveNan`, and the
backend `sdpa_harness.selftest.planted:masks_empty_rows_give_nan`.
"""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from sdpa_harness.backends.declarations import packed, supports
from sdpa_harness.selftest import addressing_faults, arithmetic_faults, features, paged, state_faults
from sdpa_harness.selftest.tiled import KEY_BLOCK
from sdpa_harness.selftest.variants import FlushesFp16, TruncatesBf16, Unfused

TRIGGERS = msgspec.toml.decode(Path(__file__).with_name("triggers.toml").read_bytes(), type=dict[str, list[str]])


def _class_of(fault: str) -> Any:
    family, words = fault.split("/")
    module = addressing_faults if family in ("layout", "masks", "indexing") else arithmetic_faults
    return getattr(
        {"features": features, "paged": paged, "state": state_faults}.get(family, module),
        words.title().replace("-", ""),
    )


FAULTS = {name: _class_of(name) for name in TRIGGERS}
FEATURE_FAULTS = [name for name in FAULTS if issubclass(FAULTS[name], features.WithFeatures)]
PACKED_FAULTS = [name for name in FAULTS if issubclass(FAULTS[name], paged.Paged)]
DENSE_FAULTS = [name for name in FAULTS if name not in FEATURE_FAULTS + PACKED_FAULTS]  # These take plain SDPA calls.


def backend_name(fault: str) -> str:
    return f"{__name__}:{re.sub('[/-]', '_', fault)}"


def declared(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Returns one of the self-test's kernels, marked with the calls that it supports and with its conventions."""
    if isinstance(kernel, paged.Paged):
        return packed(replay="any", backward=True)(kernel)
    return supports(
        invalid_calls=True,
        unusual_calls=False,
        causal="bottom_right" if getattr(kernel, "bottom_right", False) else "top_left",
        unfused=isinstance(kernel, Unfused),
        flushes_fp16=isinstance(kernel, FlushesFp16),
        truncates_bf16=isinstance(kernel, TruncatesBf16),
        batch_invariant=getattr(kernel, "batch_invariant", False),
    )(kernel)


def planted(fault: str) -> Callable[..., Any]:
    """Returns a new kernel with this fault."""
    return declared(FAULTS[fault]() if fault in PACKED_FAULTS else FAULTS[fault](key_block=KEY_BLOCK))


@functools.cache
def __getattr__(name: str) -> Callable[..., Any]:
    for fault in FAULTS:
        if backend_name(fault) == f"{__name__}:{name}":
            return planted(fault)
    raise AttributeError(f"no planted fault is named {name!r}")
