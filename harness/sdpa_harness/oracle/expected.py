from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property

from torch import Tensor

MARGIN = 4  # times the noise. One rounding counts as its largest error, which is 2.4 times its rms


@dataclass(frozen=True)
class Expected:
    value: Tensor
    noise: Tensor
    slack: Tensor  # infinite where anything goes
    allowed_bias: Tensor  # how far all elements together may err toward or away from zero, beyond the slack

    @cached_property
    def budget(self) -> Tensor:
        return MARGIN * self.noise + self.slack

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Expected":
        return Expected(*(function(getattr(self, field.name)) for field in fields(self)))
