# STUB
from sdpa_harness.checks.model import BuiltModel, built_model, call_on_math, calls_in_model, grad_of_output, visit_calls

__all__ = ["BuiltModel", "built_model", "call_on_math", "calls_in_model", "grad_of_output", "visit_calls"]
