"""The right value of a tensor, with the error that a correct kernel may have in each element."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property

from torch import Tensor

# The budget is this many times the noise. A rounding counts as its largest error, which is 2.4 times its rms, so that
# is over nine standard deviations: a correct kernel stays within it on billions of elements.
MARGIN = 4


@dataclass(frozen=True)
class Expected:
    value: Tensor
    noise: Tensor  # Independent errors, which add in squares.
    slack: Tensor  # Errors that add up. It is infinite where any answer is right.
    allowed_bias: Tensor  # All elements together may err this far toward or away from zero, beyond the slack.

    @cached_property
    def budget(self) -> Tensor:
        return MARGIN * self.noise + self.slack

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Expected":
        return Expected(*(function(getattr(self, field.name)) for field in fields(self)))
