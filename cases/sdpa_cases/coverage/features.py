# STUB
from sdpa_cases.generate.factors import missing_feature_cases as completing

__all__ = ["completing"]
