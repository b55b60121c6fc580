"""The mathematics of one attention call, apart from how its tensors lie in memory."""

import math
import re
from dataclasses import dataclass

from sdpa_cases.errors import CaseError, require_choice

Shape = tuple[int, ...]

DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
NAMED_AXES = {
    "dtype": tuple(DTYPES),
    "values": (
        "normal",
        "large",
        "negative",
        "overflow",
        "negative_overflow",
        "wide",
        "offset",
        "pick",
        "pair",
        "count",
    ),
    "invalid": ("none", "long_v", "short_v", "no_kv_heads", "long_mask", "short_mask"),
    "mask": ("none", "all", "holes", "dead_rows", "padding", "left_padding", "window", "lower"),
    "mask_type": ("bool", "additive", "fp32"),
    "mask_fill": ("-inf", "min", "-1e9", "-1e4"),
}
SIZES = ("batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim", "v_dim")

MAX_TENSOR_ELEMENTS = 2**27
MAX_SCORES = 2**32
MAX_DROPOUT_SCORES = 2**20
MAX_DROPOUT_KEYS = 4096

_MASK_DEFAULTS = {"mask_type": "bool", "mask_shape": "bhqk", "mask_fill": "-inf"}


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Sizes, dtype, values, mask, scale and flags. docs/cases.md describes each field."""

    dtype: str = "fp32"
    batch: int = 2
    heads: int = 3
    kv_heads: int = 0  # 0 stands for `heads`
    q_len: int = 17
    kv_len: int = 0  # 0 stands for `q_len`
    head_dim: int = 16
    v_dim: int = 0  # 0 stands for `head_dim`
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
    q_repeats: str = ""
    k_repeats: str = ""
    v_repeats: str = ""
    grad_out_repeats: str = ""
    seed: int = 0

    def __post_init__(self) -> None:
        self._normalize()
        for axis, choices in NAMED_AXES.items():
            require_choice(axis, getattr(self, axis), choices)
        self._check_sizes()
        self._check_mask()
        self._check_dropout()
        self._check_invalid_call()
        if self.values == "wide" and self.dtype == "fp16":
            raise CaseError("the values 'wide' do not fit fp16")
        if self.scale is not None and not math.isfinite(self.scale):
            raise CaseError(f"scale must be finite, not {self.scale}")
        _require_letters("grads", self.grads, "qkvm")
        if "m" in self.grads and self.mask_type == "bool":
            raise CaseError("the mask's gradient needs a mask of the type additive or fp32")
        for tensor in ("q", "k", "v", "grad_out"):
            _require_letters(f"{tensor}_repeats", self.repeats(tensor), "bhld")
        if self.grad_out_repeats and not self.grads:
            raise CaseError("grad_out_repeats needs grads")

    def _normalize(self) -> None:
        """Give one problem one spelling, so that equal problems have equal ids."""
        for size, default in (("kv_heads", self.heads), ("kv_len", self.q_len), ("v_dim", self.head_dim)):
            object.__setattr__(self, size, getattr(self, size) or default)
        if self.scale is not None:
            object.__setattr__(self, "scale", self.scale + 0.0)
        if self.mask_type == self.dtype == "fp32":
            object.__setattr__(self, "mask_type", "additive")

    def _check_sizes(self) -> None:
        for name, least in (*((size, 1) for size in SIZES), ("window", 0), ("seed", 0)):
            value = getattr(self, name)
            if type(value) is not int or not least <= value < 2**63:
                raise CaseError(f"{name} must be a whole number from {least} to 2^63, not {value!r}")
        if self.heads % self.kv_heads:
            raise CaseError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")
        if max(math.prod(self.shape(tensor)) for tensor in (*self.tensors, "grad_out")) > MAX_TENSOR_ELEMENTS:
            raise CaseError(f"a tensor may hold at most {MAX_TENSOR_ELEMENTS:,} elements")
        if math.prod(self.score_shape) > MAX_SCORES:
            raise CaseError(f"batch * heads * q_len * kv_len may be at most {MAX_SCORES:,}")

    def _check_mask(self) -> None:
        if not re.fullmatch(r"([b1]?[h1])?[q1][k1]", self.mask_shape):
            raise CaseError(
                f"unknown mask shape {self.mask_shape!r}; choose from bhqk, hqk, qk, with 1 for any letter (b11k)"
            )
        if self.mask == "none":
            for name, default in _MASK_DEFAULTS.items():
                if getattr(self, name) != default:
                    raise CaseError(f"{name} needs a mask")
        elif self.causal:
            raise CaseError("SDPA takes either is_causal or a mask; the mask 'lower' spells out a causal one")
        if self.window and self.mask != "window":
            raise CaseError("window needs the mask 'window'")
        if self.mask_type == "bool" and self.mask_fill != "-inf":
            raise CaseError("a bool mask has no fill; choose the mask type additive or fp32")
        if self.mask_fill == "-1e9" and self.mask_dtype == "fp16":
            raise CaseError("the mask fill -1e9 does not fit fp16; choose from -inf, min, -1e4")

    def _check_dropout(self) -> None:
        if not 0 <= self.dropout < 1:
            raise CaseError(f"dropout must be at least 0 and below 1, not {self.dropout}")
        if not self.dropout:
            return
        # The kept set is read off a one-hot V, which shows only weights that are not tiny.
        if self.mask_fill != "-inf" or set(self.v_repeats) & set("ld"):
            raise CaseError("dropout needs the mask fill -inf, and a V that does not repeat along l or d")
        if math.prod(self.score_shape) > MAX_DROPOUT_SCORES or self.kv_len > MAX_DROPOUT_KEYS:
            raise CaseError(f"dropout takes at most {MAX_DROPOUT_KEYS:,} keys and {MAX_DROPOUT_SCORES:,} scores")

    def _check_invalid_call(self) -> None:
        if self.invalid == "none":
            return
        if self.kv_len < 3 or self.grads or self.dropout:
            raise CaseError("an invalid call needs at least 3 keys, no grads and no dropout")
        if self.invalid.endswith("mask") and (self.mask == "none" or not self.mask_shape.endswith("k")):
            raise CaseError(f"the invalid call {self.invalid} needs a mask with a key dim")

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
        return self.dtype if self.mask_type == "additive" else self.mask_type

    @property
    def score_shape(self) -> Shape:
        return (self.batch, self.heads, self.q_len, self.kv_len)

    @property
    def effective_scale(self) -> float:
        return 1 / math.sqrt(self.head_dim) if self.scale is None else self.scale

    def shape(self, tensor: str) -> Shape:
        if tensor == "mask":
            full = self.score_shape[-len(self.mask_shape) :]
            return tuple(1 if letter == "1" else size for letter, size in zip(self.mask_shape, full, strict=False))
        return {
            "q": (self.batch, self.heads, self.q_len, self.head_dim),
            "k": (self.batch, self.kv_heads, self.kv_len, self.head_dim),
            "v": (self.batch, self.kv_heads, self.kv_len, self.v_dim),
            "grad_out": (self.batch, self.heads, self.q_len, self.v_dim),
        }[tensor]

    def repeats(self, tensor: str) -> str:
        """The dims, as letters of "bhld", along which the values of Q, K, V or grad_out do not change."""
        return str(getattr(self, f"{tensor}_repeats"))

    def distinct_shape(self, tensor: str) -> Shape:
        """The shape with each dim along which values repeat cut to 1."""
        if tensor == "mask":
            return self.shape(tensor)
        dims = zip("bhld", self.shape(tensor), strict=True)
        return tuple(1 if letter in self.repeats(tensor) else size for letter, size in dims)


def _require_letters(what: str, value: str, letters: str) -> None:
    if value != "".join(letter for letter in letters if letter in value):
        raise CaseError(f"unknown {what} {value!r}; choose letters from {letters}, in that order")
