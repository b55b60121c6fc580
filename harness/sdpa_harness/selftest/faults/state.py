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
    _Remembers,
    _StateFault,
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
    "_Remembers",
    "_StateFault",
]
