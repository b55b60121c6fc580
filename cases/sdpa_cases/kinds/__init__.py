"""Defines the kind of problem that is a whole small model, which makes SDPA calls of its own.

Chooses the kind of a problem. Each kind has axes and rules of its own, beside those of a dense call.
"""

import math
from dataclasses import dataclass, fields
from typing import Any

from sdpa_cases.axes import AXES, DEFAULTS, ModelAxes, PackedAxes
from sdpa_cases.errors import CaseError, TooLarge
from sdpa_cases.packed import PackedProblem
from sdpa_cases.problem import DenseProblem, Problem

MAX_MODEL_WIDTH = 1024
MAX_MODEL_SCORES = 2**26

_CHOSEN_BY_THE_CASE = ("dtype", "batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim", "mask", "grads", "seed")
_DECODING = ("llama_decode", "llama_static")


@dataclass(frozen=True, kw_only=True)
class ModelProblem(ModelAxes, DenseProblem):
    why_no_layouts = "a model decides its layouts itself"

    def check_rules(self) -> None:
        super().check_rules()
        model, rows, keys = self.model, self.q_len, self.kv_len
        defaults = {**DEFAULTS, "model": model, "v_dim": self.head_dim}
        for name, value in vars(self).items():
            if name not in _CHOSEN_BY_THE_CASE and value != defaults[name]:
                raise CaseError(f"a model decides {name} itself; it takes only {', '.join(_CHOSEN_BY_THE_CASE)}")
        needs = {
            "no size of 0, and an even head_dim": not self.unusual_form and self.head_dim % 2 == 0,
            "the mask none, padding or left_padding": self.mask in ("none", "padding", "left_padding"),
            "no mask": self.mask == "none" or model not in ("whisper", "dit"),
            "grads qkv or none": self.grads in ("", "qkv"),
            "no grads, and more keys than queries": model not in _DECODING or (keys > rows and not self.grads),
            "as many keys as queries": keys == rows or model not in ("modernbert", "llama", "gpt2", "dit"),
            "as many kv_heads as heads": self.kv_heads == self.heads or model.startswith("llama"),
            "a square q_len": model != "dit" or math.isqrt(rows) ** 2 == rows,
        }
        if unmet := next((need for need, met in needs.items() if not met), None):
            raise CaseError(f"the model {model} needs {unmet}")
        scores = self.batch * self.heads * max(rows, keys) ** 2
        if self.heads * self.head_dim > MAX_MODEL_WIDTH or scores > MAX_MODEL_SCORES:
            raise TooLarge(f"a model may be {MAX_MODEL_WIDTH:,} wide, with {MAX_MODEL_SCORES:,} scores in a call")


# A problem is of a kind if it sets the first axis of that kind.
_OWN_AXES: dict[type[Problem], list[str]] = {
    ModelProblem: [each.name for each in fields(ModelAxes)],
    PackedProblem: [each.name for each in fields(PackedAxes)],
}


def problem_of(**axes: Any) -> Problem:
    """Makes a problem of the kind that the axes call for. An axis of another kind must have its default."""
    kind = next((kind for kind, (first, *_) in _OWN_AXES.items() if _is_set(first, axes)), DenseProblem)
    for other, names in _OWN_AXES.items():
        for name in names if other is not kind else ():
            if _is_set(name, axes):
                raise CaseError(f"{name} needs {names[0] if kind is DenseProblem else 'a case without a model'}")
            axes.pop(name, None)
    return kind(**axes)


def _is_set(name: str, axes: dict[str, Any]) -> bool:
    return name in axes and axes[name] is not DEFAULTS[name] and AXES[name].checked(name, axes[name]) != DEFAULTS[name]
