"""Each planted fault as a backend with a name: `sdpa_harness.selftest.planted:masks_empty_rows_give_nan`."""

import functools
import re

from sdpa_harness.backends.support import supports
from sdpa_harness.selftest.faults import FAULTS
from sdpa_harness.selftest.tiled import Tiled

KEY_BLOCK = 128
_FAULT_OF_NAME = {re.sub(r"\W", "_", fault): fault for fault in FAULTS}


def backend_name(fault: str) -> str:
    return f"{__name__}:{next(name for name, each in _FAULT_OF_NAME.items() if each == fault)}"


@functools.cache
def __getattr__(name: str) -> Tiled:
    if name not in _FAULT_OF_NAME:
        raise AttributeError(f"no planted fault is named {name!r}")
    return supports(invalid_calls=True, unusual_calls=False)(FAULTS[_FAULT_OF_NAME[name]](key_block=KEY_BLOCK))
