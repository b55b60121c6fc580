# STUB
from sdpa_harness.runner.code_tracking import (
    _CACHES,
    _MAPPED_LIBRARY,
    _MAPS,
    _OF_THE_MACHINE,
    _OTHERS,
    _hear,
    _is_own_source,
    _is_the_users,
    _loaded,
    _pending,
    _settled,
    _variables,
    newly_read,
    start_watching,
)

__all__ = [
    "_CACHES",
    "_MAPPED_LIBRARY",
    "_MAPS",
    "_OF_THE_MACHINE",
    "_OTHERS",
    "_hear",
    "_is_own_source",
    "_is_the_users",
    "_loaded",
    "_pending",
    "_settled",
    "_variables",
    "newly_read",
    "start_watching",
]
