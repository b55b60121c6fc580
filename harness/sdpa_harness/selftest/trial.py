# STUB
from sdpa_harness.selftest.scoring import (
    _QUICK_STRIDE,
    OURS,
    Tally,
    Trial,
    _peer_objections,
    _target,
    peer_subset,
    returns_zeros,
)

__all__ = ["OURS", "_QUICK_STRIDE", "Tally", "Trial", "_peer_objections", "_target", "peer_subset", "returns_zeros"]
