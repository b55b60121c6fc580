# STUB
from sdpa_harness.diagnose.shrink import Experiments as Lab

__all__ = ["Lab"]
