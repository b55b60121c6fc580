import math
from dataclasses import dataclass

import torch

from sdpa_cases.values import torch_dtype


@dataclass(frozen=True)
class Precision:
    """How a correct kernel for one dtype rounds."""

    unit: float  # unit roundoff of the dtype
    accumulator: float  # unit roundoff of sums and of the softmax
    tiny: float  # the dtype's smallest subnormal
    flush: float  # the accumulator may flush anything smaller to zero

    @classmethod
    def of(cls, dtype: str) -> "Precision":
        info = torch.finfo(torch_dtype(dtype))
        # The float64 reference rounds as much as a float64 kernel, so that accumulator counts twice.
        accumulator = 2.0**-52 if dtype == "fp64" else 2.0**-24
        return cls(info.eps / 2, accumulator, info.smallest_normal * info.eps, flush=2.0**-126)

    @property
    def underflow(self) -> float:
        """The absolute error of rounding a number near zero to the dtype."""
        return max(self.tiny / 2, self.flush)

    def sum_error(self, terms: int) -> float:
        """Error of a sum of like-signed terms, relative to the sum."""
        return (4 + math.sqrt(terms) + terms / 16) * self.accumulator

    def dot_error(self, terms: int) -> float:
        """Error of a short dot product, relative to the sum of its terms' magnitudes."""
        return (1 + math.sqrt(terms) / 2) * self.accumulator
