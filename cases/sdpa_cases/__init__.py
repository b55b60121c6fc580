"""Defines what to test: attention problems, their layouts, and suites. Only building tensors imports torch."""

from sdpa_cases.case import Case, grid
from sdpa_cases.errors import CaseError
from sdpa_cases.suites import suite

__all__ = ["Case", "CaseError", "grid", "suite"]
