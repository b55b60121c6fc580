# STUB
from sdpa_cases.kinds import _CHOSEN_BY_THE_CASE, _DECODING, MAX_MODEL_SCORES, MAX_MODEL_WIDTH, ModelProblem

__all__ = ["MAX_MODEL_SCORES", "MAX_MODEL_WIDTH", "_CHOSEN_BY_THE_CASE", "_DECODING", "ModelProblem"]
