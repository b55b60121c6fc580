"""Defines the subclasses of `Problem` for ONNX's operators and whole models, and picks a class from the axes."""

import math
from dataclasses import dataclass, fields
from typing import Any

from sdpa_cases.axes import AXES, DEFAULTS, ModelAxes, OnnxAxes, PackedAxes
from sdpa_cases.errors import CaseError, TooLarge, require
from sdpa_cases.packed import PackedProblem
from sdpa_cases.problem import Problem

MAX_MODEL_WIDTH = 1024
MAX_MODEL_SCORES = 2**26

_MODEL_INPUTS = ("dtype", "batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim", "mask", "grads", "seed")


@dataclass(frozen=True, kw_only=True)
class OnnxProblem(OnnxAxes, Problem):
    """A dense call with at least one option that only ONNX's operators have."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.past < self.kv_len, "past needs more keys than that")
        require(not (self.offset and self.past), "offset needs a case without a past")
        require(not self.opset or self.opset >= 23, "opset needs a number from 23 on")
        require(not self.mask_keys or self.mask_keys < self.shape("mask")[-1], "mask_keys needs a longer mask")
        rotated = self.rotary_dim or self.head_dim
        if self.is_rotated and (rotated % 2 or rotated > self.head_dim or self.grads):
            raise CaseError("rotary needs an even number of features, up to head_dim, and no grads")
        if self.scores != "none":
            require(self.mask_fill == "-inf", "scores needs the mask fill -inf")
            require(math.prod(self.score_shape) <= 2**24, "scores needs at most 2^24 scores")
            require(not (self.alibi or self.sinks), "scores goes with neither alibi nor sinks")

    @property
    def side_outputs(self) -> dict[str, str]:
        outputs: dict[str, str] = {}
        if self.past:
            outputs.update(present_key="k", present_value="v")
        if self.is_rotated:
            outputs.update(rotated_q="q", rotated_k="k")
        if self.scores != "none":
            outputs.update(scores="scores")
        return outputs | super().side_outputs


@dataclass(frozen=True, kw_only=True)
class ModelProblem(ModelAxes, Problem):
    """A small model, which `models.build` makes from the sizes, the dtype and the mask."""

    is_model = True
    why_no_layouts = "a model decides its layouts itself"

    def __post_init__(self) -> None:
        super().__post_init__()
        model, rows, keys = self.model, self.q_len, self.kv_len
        defaults = {**DEFAULTS, "model": model, "v_dim": self.head_dim}
        for name, value in vars(self).items():
            if name not in _MODEL_INPUTS and value != defaults[name]:
                raise CaseError(f"a model decides {name} itself; it takes only {', '.join(_MODEL_INPUTS)}")
        needs = f"the model {model} needs"
        require(not self.unusual_form and self.head_dim % 2 == 0, f"{needs} no size of 0, and an even head_dim")
        require(self.mask in ("none", "padding", "left_padding"), f"{needs} the mask none, padding or left_padding")
        require(self.mask == "none" or model not in ("whisper", "dit"), f"{needs} no mask")
        require(self.grads in ("", "qkv"), f"{needs} grads qkv or none")
        if model in ("llama_decode", "llama_static"):
            require(keys > rows and not self.grads, f"{needs} no grads, and more keys than queries")
        if model in ("modernbert", "llama", "gpt2", "dit"):
            require(keys == rows, f"{needs} as many keys as queries")
        require(self.kv_heads == self.heads or model.startswith("llama"), f"{needs} as many kv_heads as heads")
        require(model != "dit" or math.isqrt(rows) ** 2 == rows, f"{needs} a square q_len")
        scores = self.batch * self.heads * max(rows, keys) ** 2
        if self.heads * self.head_dim > MAX_MODEL_WIDTH or scores > MAX_MODEL_SCORES:
            raise TooLarge(f"a model may be {MAX_MODEL_WIDTH:,} wide, with {MAX_MODEL_SCORES:,} scores in a call")


@dataclass(frozen=True, kw_only=True)
class UsersModelProblem(ModelAxes, Problem):
    """A user's own model. Its axis `model` names the function that makes it, and no other axis says anything of it."""

    is_model = True
    why_no_layouts = ModelProblem.why_no_layouts

    def __post_init__(self) -> None:
        require(":" in self.model, f"a model of your own is named as module:function, not {self.model!r}")
        vars(self).update(kv_heads=self.heads, v_dim=self.head_dim)

    @property
    def function(self) -> str:  # type: ignore[override]
        return self.model


_KINDS = {ModelAxes: ModelProblem, PackedAxes: PackedProblem, OnnxAxes: OnnxProblem}
_KIND_OF_AXIS: dict[str, type[Problem]] = {axis.name: kind for axes, kind in _KINDS.items() for axis in fields(axes)}


def problem_of(**axes: Any) -> Problem:
    """Returns a problem of the kind whose axes are set. The axes of other kinds may be given with their defaults."""
    if ":" in str(axes.get("model")):
        problem = UsersModelProblem(model=axes["model"])
        for name, value in axes.items():
            require(value == problem.axis(name), f"a model of your own decides {name} itself")
        return problem
    axes.setdefault("kv_len", axes.get("q_len", DEFAULTS["q_len"]))
    kind_specific = {}
    for name in _KIND_OF_AXIS:
        value = axes.pop(name, DEFAULTS[name])
        if value is not DEFAULTS[name] and AXES[name].checked(name, value) != DEFAULTS[name]:
            kind_specific[name] = value
    if not kind_specific:
        return Problem(**axes)
    first, *others = kind_specific
    kind = _KIND_OF_AXIS[first]
    require(first == "requests" or not kind.is_packed, f"{first} needs requests")
    for name in others:
        require(_KIND_OF_AXIS[name] is kind, f"{name} does not go with {first}")
    return kind(**axes, **kind_specific)
