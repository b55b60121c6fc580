# STUB
from sdpa_harness.selftest.addressing_faults import (
    CrashesOnMisalignedKeys,
    EmptyRowsUnwritten,
    ForwardVaries,
    LengthsNotCompared,
    OutputBufferReused,
    PlanIgnoresDtype,
    PlanIgnoresScale,
    PlanIgnoresStrides,
    ScalesQueryInPlace,
    StatisticsSharedByCalls,
    WritesPastTheKeys,
)

__all__ = [
    "CrashesOnMisalignedKeys",
    "EmptyRowsUnwritten",
    "ForwardVaries",
    "LengthsNotCompared",
    "OutputBufferReused",
    "PlanIgnoresDtype",
    "PlanIgnoresScale",
    "PlanIgnoresStrides",
    "ScalesQueryInPlace",
    "StatisticsSharedByCalls",
    "WritesPastTheKeys",
]
