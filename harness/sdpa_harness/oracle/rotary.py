# STUB
from sdpa_harness.oracle.reference import rotate, rotated_operand

__all__ = ["rotate", "rotated_operand"]
