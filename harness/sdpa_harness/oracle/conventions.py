"""Lists the ways in which correct attention kernels differ, and how each number format rounds. It needs no torch."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from sdpa_cases.errors import require_choice
from sdpa_cases.problem import Problem

if TYPE_CHECKING:
    from torch import Tensor

Count = TypeVar("Count", float, "Tensor")

FLUSH = 2.0**-126  # An accumulator may flush anything smaller to zero.
_LEAST_NORMAL_FP16 = 2.0**-14


class Format(NamedTuple):
    unit: float  # This is the relative error of one rounding.
    underflow: float  # This is the absolute error of a rounding near zero.
    largest: float
    floor: float = 0.0  # A format that is scaled to a tensor's largest element resolves only this share of it.


FORMATS = {
    "fp64": Format(2.0**-52, FLUSH, math.inf),  # The unit is doubled, since the reference rounds as much.
    "fp32": Format(2.0**-21, FLUSH, math.inf),  # GPUs build a float32 product from three TF32 ones.
    "tf32": Format(2.0**-10, FLUSH, math.inf),  # Tensor cores truncate to it, which doubles the unit.
    "fp16": Format(2.0**-11, 2.0**-25, 65504),
    "bf16": Format(2.0**-8, FLUSH, math.inf),
    "fp8": Format(2.0**-4, 2.0**-10, 448, floor=2.0**-10 / 448),
    "fp8_e5m2": Format(2.0**-3, 2.0**-17, 57344),
    "int8": Format(2.0**-8, FLUSH, math.inf, floor=2.0**-8),
}


@dataclass(frozen=True)
class Conventions:
    """The choices that a correct kernel is free to make, which the reference follows. The defaults are torch's."""

    causal: str = "top_left"
    empty_rows: str = "zeros"  # This is the output of a row that sees no key.
    precision: str | None = None  # The kernel multiplies in this format, if that is not the inputs' dtype.
    unfused: bool = False  # The kernel may keep scores in the inputs' dtype, as ONNX allows.
    flushes_fp16: bool = False  # Its matrix products read fp16 subnormals as 0.
    truncates_bf16: bool = False  # It rounds toward zero when it converts to bf16.
    unrounded_inputs: bool = False  # A compiler may fuse it with earlier operators, so that its inputs are not rounded.

    def __post_init__(self) -> None:
        require_choice("causal alignment", self.causal, ("top_left", "bottom_right"))
        require_choice("empty_rows convention", self.empty_rows, ("zeros", "mean", "undefined"))
        if self.precision is not None:
            require_choice("precision", self.precision, FORMATS)

    def differences_from_torch(self) -> str:
        """Says where these differ from torch's, for reports."""
        return ", ".join(f"{name}={value}" for name, value in vars(self).items() if value != getattr(Conventions, name))


@dataclass(frozen=True)
class Precision:
    """The sizes of one kernel's rounding errors."""

    unit: float  # The unit roundoff of the results, and of what is rounded for a matrix product.
    operand: float  # The unit roundoff of the inputs. It is 0 where a product takes them as they are.
    accumulator: float  # The unit roundoff of sums and of the softmax.
    underflow: float  # The absolute error of a result near zero.
    operand_underflow: float  # The same for a number that goes into a matrix product.
    floor: float  # A format that is scaled to a tensor's largest element resolves only this share of it.
    flush: float  # A matrix product reads anything smaller as 0.
    shrink: float  # Besides its rounding error, truncation moves a number toward zero by up to this share.

    @classmethod
    def of(cls, problem: Problem, conventions: Conventions) -> "Precision":
        dtype = problem.dtype
        working = conventions.precision or dtype  # The kernel multiplies in this format.
        if FORMATS[problem.softmax_dtype].unit > FORMATS[dtype].unit:
            working = problem.softmax_dtype
        unit = max(FORMATS[dtype].unit, FORMATS[working].unit)
        underflow = max(FORMATS[dtype].underflow, FORMATS[working].underflow)
        flush = _LEAST_NORMAL_FP16 if conventions.flushes_fp16 and "fp16" in (dtype, working) else 0.0
        return cls(
            unit=unit,
            operand=unit if working != dtype or dtype == "fp32" or conventions.unrounded_inputs else 0.0,
            accumulator=2.0**-52 if dtype == working == "fp64" else 2.0**-24,
            underflow=underflow,
            operand_underflow=max(underflow, flush),
            floor=FORMATS[working].floor,
            flush=flush,
            shrink=FORMATS["bf16"].unit if conventions.truncates_bf16 and "bf16" in (dtype, working) else 0.0,
        )

    def sum_error(self, terms: Count) -> Count:
        """Error of a long sum, relative to the sum of its terms' magnitudes. Equal terms can reach it."""
        # An addition errs by a unit of the running sum, which averages half the total. The 8 covers exp and division.
        return (8 + terms / 2) * self.accumulator
