# STUB
from sdpa_harness.backends.loading import load_backend, load_guard
from sdpa_harness.backends.loading import select_sdpa_for as use_the_sdpa_of

__all__ = ["load_backend", "load_guard", "use_the_sdpa_of"]
