"""Exposes each planted fault as a backend, such as `sdpa_harness.selftest.planted:masks_empty_rows_give_nan`."""

import functools
import re
from collections.abc import Callable
from typing import Any

from sdpa_harness.backends.packed import packed
from sdpa_harness.backends.support import supports
from sdpa_harness.selftest.faults import DENSE_FAULTS, FAULTS
from sdpa_harness.selftest.paged import Paged

KEY_BLOCK = 128
_FAULT_OF_NAME = {re.sub(r"\W", "_", fault): fault for fault in FAULTS}


def backend_name(fault: str) -> str:
    return f"{__name__}:{next(name for name, each in _FAULT_OF_NAME.items() if each == fault)}"


def declared(kernel: Callable[..., Any]) -> Callable[..., Any]:
    declare = packed(replay="any") if isinstance(kernel, Paged) else supports(invalid_calls=True, unusual_calls=False)
    return declare(kernel)


def planted(fault: str) -> Callable[..., Any]:
    return declared(FAULTS[fault](key_block=KEY_BLOCK) if fault in DENSE_FAULTS else FAULTS[fault]())


@functools.cache
def __getattr__(name: str) -> Callable[..., Any]:
    if name not in _FAULT_OF_NAME:
        raise AttributeError(f"no planted fault is named {name!r}")
    return planted(_FAULT_OF_NAME[name])
