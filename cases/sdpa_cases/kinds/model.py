# STUB
from sdpa_cases.kinds import ModelProblem

__all__ = ["ModelProblem"]
