# STUB
from sdpa_harness.checks.huge import (
    _CGROUP_ROOT,
    _CGROUPS,
    _GIGABYTE,
    _MULTIPLICATIONS_ON_ACCELERATORS,
    _MULTIPLICATIONS_PER_TIMEOUT,
    _OWN_WORK,
    _huge_calls,
    _time_factor,
    bytes_needed,
    free_bytes,
    room_for_huge_calls,
    why_it_cannot_fit,
)

__all__ = [
    "_CGROUPS",
    "_CGROUP_ROOT",
    "_GIGABYTE",
    "_MULTIPLICATIONS_ON_ACCELERATORS",
    "_MULTIPLICATIONS_PER_TIMEOUT",
    "_OWN_WORK",
    "_huge_calls",
    "_time_factor",
    "bytes_needed",
    "free_bytes",
    "room_for_huge_calls",
    "why_it_cannot_fit",
]
