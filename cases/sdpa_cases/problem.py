"""The mathematics of one attention call, apart from how its tensors lie in memory."""

import math
import operator
from dataclasses import dataclass, fields, replace
from itertools import dropwhile
from typing import Any

from sdpa_cases import requests
from sdpa_cases.errors import as_flag, require_choice
from sdpa_cases.rules import check_problem

Shape = tuple[int, ...]

DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_DTYPE_ALIASES = {**{long: short for short, long in DTYPES.items()}, "half": "fp16", "double": "fp64"}
DTYPE_AXES = ("dtype", "softmax", "mask_type")
# The tensors that are passed with size 1, and along which dims.
_BROADCASTS = {
    "none": ((), ""),
    "kv_batch": (("k", "v"), "b"),
    "kv_heads": (("k", "v"), "h"),
    "kv_both": (("k", "v"), "bh"),
    "q_batch": (("q",), "b"),
    "q_heads": (("q",), "h"),
}
NAMED_AXES = {
    "dtype": tuple(DTYPES),
    "values": (
        *("normal", "large", "negative", "overflow", "negative_overflow", "wide", "offset"),
        *("pick", "pair", "count", "constant"),
    ),
    "invalid": ("none", "long_v", "short_v", "no_kv_heads", "long_mask", "short_mask", "causal_mask"),
    "mask": (
        *("none", "all", "holes", "dead_rows", "padding", "left_padding", "window", "lower"),
        *("lower_right", "padded_lower", "late", "one_dead_row"),
    ),
    "mask_type": ("bool", "additive", "fp32", "causal_bias"),
    "mask_fill": ("-inf", "min", "-1e9", "-1e4"),
    "broadcast": tuple(_BROADCASTS),
    "autograd": ("plain", "save_on_cpu", "func"),
    "model": ("none", "modernbert", "llama", "llama_decode", "llama_static", "gpt2", "t5", "whisper", "unet", "dit"),
    "lengths": ("none", "ragged", "empty"),
    "rotary": ("none", "half", "interleaved"),
    "scores": ("none", "raw", "capped", "masked", "weights"),
    "softmax": ("none", *DTYPES),
    "unused": ("junk", "nan"),
}
# These take their pattern from a capture, so no suite can generate them.
CAPTURED_MASKS = ("captured", "captured_bias")
CHOICES = {**NAMED_AXES, "mask": (*NAMED_AXES["mask"], *CAPTURED_MASKS)}
SIZES = ("batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim", "v_dim")


def dtype_name(given: Any) -> Any:
    """Ours for a torch dtype, or for a name such as FP32 or float16. Anything else comes back as it is."""
    name = str(given).lower().removeprefix("torch.")
    return name if name in DTYPES else _DTYPE_ALIASES.get(name, given)


class _Unset(int):
    """A size that was not given, where 0 is a size too."""


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Sizes, dtype, values, mask, scale and flags. docs/cases.md describes each field."""

    dtype: str = "fp32"
    batch: int = 2
    heads: int = 3
    kv_heads: int = 0  # 0 stands for `heads`
    q_len: int = 17
    kv_len: int = _Unset()  # `q_len` if not given
    head_dim: int = 16
    v_dim: int = 0  # 0 stands for `head_dim`
    rank: int = 4
    broadcast: str = "none"
    huge: bool = False
    values: str = "normal"
    causal: bool = False
    scale: float | None = None
    mask: str = "none"
    window: int = 0
    mask_type: str = "bool"
    mask_shape: str = "bhqk"
    mask_fill: str = "-inf"
    dropout: float = 0.0
    invalid: str = "none"
    grads: str = ""
    autograd: str = "plain"
    q_repeats: str = ""
    k_repeats: str = ""
    v_repeats: str = ""
    grad_out_repeats: str = ""
    q_overlap: str = ""
    k_overlap: str = ""
    v_overlap: str = ""
    mask_overlap: str = ""
    grad_out_overlap: str = ""
    seed: int = 0
    pattern: str = ""
    data: str = ""
    model: str = "none"
    replays: int = 0
    # Features, which SDPA lacks.
    softcap: float = 0.0
    left: int = -1
    right: int = -1
    past: int = 0
    offset: str = ""
    lengths: str = "none"
    and_causal: bool = False
    mask_keys: int = 0
    rotary: str = "none"
    rotary_dim: int = 0
    position_ids: bool = False
    merged_heads: bool = False
    scores: str = "none"
    softmax: str = "none"
    opset: int = 0
    prescaled: bool = False
    requests: str = ""
    prefix: int = 0
    # How requests are handed over. These change no value.
    block: int = 0
    shuffled: bool = False
    fused: bool = False
    flattened: bool = False
    pad_tokens: int = 0
    unused: str = "junk"
    host_excess: int = 0

    def __post_init__(self) -> None:
        self._normalize()
        for axis, choices in CHOICES.items():
            require_choice(axis, getattr(self, axis), choices)
        check_problem(self)

    def _normalize(self) -> None:
        """Give one problem one spelling, so that equal problems have equal ids."""
        for axis in DTYPE_AXES:
            if getattr(self, axis) not in NAMED_AXES[axis]:
                object.__setattr__(self, axis, dtype_name(getattr(self, axis)))
        for axis in _FLAGS:
            if type(flag := getattr(self, axis)) is not bool:
                object.__setattr__(self, axis, as_flag(axis, flag))
        for size, value in requests.sizes(self.requests).items():
            object.__setattr__(self, size, value)
        for size, default in (("kv_heads", self.heads), ("v_dim", self.head_dim)):
            object.__setattr__(self, size, getattr(self, size) or default)
        if isinstance(self.kv_len, _Unset):
            object.__setattr__(self, "kv_len", self.q_len)
        if self.scale is not None:
            object.__setattr__(self, "scale", self.scale + 0.0)
        object.__setattr__(self, "softcap", self.softcap + 0.0)
        object.__setattr__(self, "offset", str(self.offset))
        if self.mask_type == self.dtype == "fp32":
            object.__setattr__(self, "mask_type", "additive")
        if self.mask_type == "causal_bias":
            object.__setattr__(self, "mask_shape", "qk")

    @property
    def gradients(self) -> dict[str, str]:
        """The name of each gradient, with the tensor that it belongs to."""
        tensors = ("mask" if letter == "m" else letter for letter in self.grads)
        return {f"d{tensor}": tensor for tensor in tensors}

    @property
    def tensors(self) -> tuple[str, ...]:
        """The tensors that this problem supplies."""
        return ("q", "k", "v", *(("mask",) if self.mask != "none" else ()), *(("grad_out",) if self.grads else ()))

    @property
    def mask_dtype(self) -> str:
        return {"additive": self.dtype, "causal_bias": "bool"}.get(self.mask_type, self.mask_type)

    @property
    def score_shape(self) -> Shape:
        return (self.batch, self.heads, self.q_len, self.kv_len)

    @property
    def is_empty(self) -> bool:
        return 0 in self.score_shape

    @property
    def is_causal(self) -> bool:
        return self.causal or self.and_causal

    @property
    def features(self) -> dict[str, Any]:
        if (values := _features_of(self)) == _NO_FEATURES:
            return {}
        return {axis: value for axis, value in zip(FEATURES, values, strict=True) if value != FEATURES[axis]}

    @property
    def steps(self) -> list["Problem"]:
        """The calls of a replay, each with values of its own. Any other problem is its one step."""
        texts = self.requests.split("+") if self.requests else [""] * (self.replays or 1)
        return [replace(self, requests=text, replays=0, seed=self.seed + at) for at, text in enumerate(texts)]

    @property
    def is_replay(self) -> bool:
        return bool(self.replays) or "+" in self.requests

    @property
    def side_outputs(self) -> dict[str, str]:
        """What the call returns besides its output, each with the tensor whose shape it has."""
        return {
            **({"present_key": "k", "present_value": "v"} if self.past else {}),
            **({"rotated_q": "q", "rotated_k": "k"} if self.rotary != "none" else {}),
            **({"scores": "scores"} if self.scores != "none" else {}),
        }

    @property
    def is_captured(self) -> bool:
        """Whether building its tensors needs a capture."""
        return bool(self.pattern or self.data)

    @property
    def effective_scale(self) -> float:
        return 1 / math.sqrt(self.head_dim) if self.scale is None else self.scale

    @property
    def peculiarity(self) -> str | None:
        """What sets the call apart from those that fused kernels are written for, though SDPA takes it."""
        found = {
            f"{self.rank}-D inputs": self.rank != 4,
            "a broadcast between Q and K or V": self.broadcast != "none",
            "empty tensors": self.is_empty,
            "a 1-D mask": len(self.mask_shape) == 1,
            "torch.func": self.autograd == "func",
        }
        return next((name for name, holds in found.items() if holds), None)

    def full_shape(self, tensor: str) -> Shape:
        """After broadcasting."""
        return {
            "q": (self.batch, self.heads, self.q_len, self.head_dim),
            "k": (self.batch, self.kv_heads, self.kv_len, self.head_dim),
            "v": (self.batch, self.kv_heads, self.kv_len, self.v_dim),
            "mask": self.score_shape,
            "scores": self.score_shape,
            "grad_out": (self.batch, self.heads, self.q_len, self.v_dim),
        }[tensor]

    def shape(self, tensor: str) -> Shape:
        """Before broadcasting, in a call of rank 4."""
        if tensor == "mask":
            full = self.score_shape[-len(self.mask_shape) :]
            return tuple(1 if letter == "1" else size for letter, size in zip(self.mask_shape, full, strict=False))
        tensors, dims = _BROADCASTS[self.broadcast]
        return _cut(self.full_shape(tensor), dims) if tensor in tensors else self.full_shape(tensor)

    def at_rank(self, shape: Shape) -> Shape:
        """A shape as the call has it: without its leading dims, or with the batch split in two."""
        if self.rank < 5 or len(shape) < 4:
            return shape[-self.rank :]
        inner = 1 if shape[0] % 2 else 2
        return (shape[0] // inner, inner, *shape[1:])

    def repeats(self, tensor: str) -> str:
        """The dims, as letters of "bhld", along which the values of Q, K, V or grad_out do not change."""
        return str(getattr(self, f"{tensor}_repeats", ""))

    def overlap(self, tensor: str) -> str:
        """A layout. Elements that it puts at one address have equal values, in whichever layout they are passed."""
        return str(getattr(self, f"{tensor}_overlap"))

    def distinct_shape(self, tensor: str) -> Shape:
        """The shape with each dim along which values repeat cut to 1."""
        return self.shape(tensor) if tensor == "mask" else _cut(self.shape(tensor), self.repeats(tensor))


FEATURES = {field.name: field.default for field in dropwhile(lambda field: field.name != "softcap", fields(Problem))}
_FLAGS = tuple(field.name for field in fields(Problem) if isinstance(field.default, bool))
_features_of, _NO_FEATURES = operator.attrgetter(*FEATURES), tuple(FEATURES.values())


def _cut(shape: Shape, dims: str) -> Shape:
    return tuple(1 if letter in dims else size for letter, size in zip("bhld", shape, strict=True))
