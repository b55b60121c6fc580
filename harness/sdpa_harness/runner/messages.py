# STUB
from sdpa_harness.runner.worker import (
    BackendFacts,
    Batch,
    FindNearest,
    MeasureCost,
    Settings,
    Survey,
    SurveyRequest,
    Task,
    TaskReply,
)

__all__ = [
    "BackendFacts",
    "Batch",
    "FindNearest",
    "MeasureCost",
    "Settings",
    "Survey",
    "SurveyRequest",
    "Task",
    "TaskReply",
]
