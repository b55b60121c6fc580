"""The verdict on a call with no batch, no queries or no keys: whatever elements its outputs have are zero."""

from collections.abc import Mapping

from torch import Tensor

from sdpa_harness.oracle.compare import index_of_largest
from sdpa_harness.results.records import Finding


def examine(outputs: Mapping[str, Tensor], empty_rows: str) -> list[Finding]:
    findings = []
    for name, found in outputs.items():
        if (found != 0).any() and (name != "out" or empty_rows == "zeros"):
            index = index_of_largest(found != 0)
            kind = "mismatch" if found[index].isfinite() else "nonfinite"
            findings.append(Finding(kind, f"{name}{list(index)} is {float(found[index]):g}, expected 0", name, index))
    return findings
