from dataclasses import dataclass

from sdpa_cases.errors import require_choice


@dataclass(frozen=True)
class Conventions:
    """The points on which attention libraries differ. The defaults are torch's."""

    causal: str = "top_left"
    empty_rows: str = "zeros"

    def __post_init__(self) -> None:
        require_choice("causal alignment", self.causal, ("top_left", "bottom_right"))
        require_choice("empty_rows convention", self.empty_rows, ("zeros", "mean", "undefined"))

    def departures(self) -> str:
        """Where these differ from torch's, for reports."""
        return ", ".join(f"{name}={value}" for name, value in vars(self).items() if value != getattr(Conventions, name))
