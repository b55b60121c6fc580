# STUB
from sdpa_harness.diagnose.diagnosis import one_of_each_group

__all__ = ["one_of_each_group"]
