# STUB
from sdpa_harness.runner.session import MAX_NEEDLESS_RERUNS, Confirmer, _repeats, _shapes, _suspects

__all__ = ["MAX_NEEDLESS_RERUNS", "Confirmer", "_repeats", "_shapes", "_suspects"]
