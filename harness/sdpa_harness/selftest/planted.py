"""Lists the planted faults, and exposes each as a backend.

The class `EmptyRowsGiveNan` of the family `masks` is the fault `masks/empty-rows-give-nan`, and the backend
`sdpa_harness.selftest.planted:masks_empty_rows_give_nan`.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

from sdpa_harness.backends.packed import packed
from sdpa_harness.backends.user import supports
from sdpa_harness.selftest import addressing_faults, arithmetic_faults, features, paged
from sdpa_harness.selftest.tiled import KEY_BLOCK
from sdpa_harness.selftest.variants import FlushesFp16, TruncatesBf16, Unfused

_FAMILIES = ("layout", "masks", "indexing", "numerics", "gradients", "dropout", "state", "features", "paged")


def _faults_by_name() -> dict[str, type[Any]]:
    faults = []
    for module in (addressing_faults, arithmetic_faults, features, paged):
        faults += [each for name, each in vars(module).items() if hasattr(each, "family") and name[0] != "_"]
    faults.sort(key=lambda fault: _FAMILIES.index(fault.family))
    return {f"{fault.family}/{re.sub('(?<=.)(?=[A-Z])', '-', fault.__name__).lower()}": fault for fault in faults}


FAULTS = _faults_by_name()
FEATURE_FAULTS = [name for name, fault in FAULTS.items() if fault.family == "features"]
PACKED_FAULTS = [name for name, fault in FAULTS.items() if fault.family == "paged"]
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
        causal="bottom_right" if isinstance(kernel, features.Featured) and kernel.bottom_right else "top_left",
        unfused=isinstance(kernel, Unfused),
        flushes_fp16=isinstance(kernel, FlushesFp16),
        truncates_bf16=isinstance(kernel, TruncatesBf16),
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
