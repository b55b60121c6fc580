# STUB
from sdpa_harness.backends.loading import (
    _TORCHS_SDPA,
    _hint,
    _imported,
    _load_callable,
    _ModuleFiles,
    _users_sdpa,
    load_backend,
    load_guard,
    use_the_sdpa_of,
)

__all__ = [
    "_TORCHS_SDPA",
    "_ModuleFiles",
    "_hint",
    "_imported",
    "_load_callable",
    "_users_sdpa",
    "load_backend",
    "load_guard",
    "use_the_sdpa_of",
]
