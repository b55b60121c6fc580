"""The table of axes: the parameters, such as dtype or q_len, in which one test case can differ from another.

Case ids, validation, suite files, `--where`, known issues, CSV columns and the shrinker (which reduces a failing
case to a simple one) all follow from this table. An id lists its axes in the table's order, so rows must not move.
Each row is a dataclass field. `DenseAxes` holds the axes that all problems have. The other classes hold the axes
of ONNX's operators, of packed requests and of whole models. docs/cases.md describes each axis.
"""

import enum
import numbers
import re
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from sdpa_cases.errors import CaseError, as_flag, unknown

TENSORS = ("q", "k", "v", "mask", "grad_out")
DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
# Each broadcast names the tensors that are passed with size 1, and along which dims.
BROADCASTS = {
    "none": ((), ""),
    "kv_batch": (("k", "v"), "b"),
    "kv_heads": (("k", "v"), "h"),
    "kv_both": (("k", "v"), "bh"),
    "q_batch": (("q",), "b"),
    "q_heads": (("q",), "h"),
}
_DTYPE_ALIASES = {**{long: short for short, long in DTYPES.items()}, "half": "fp16", "double": "fp64"}
_VALUES = (
    *("normal", "large", "negative", "overflow", "negative_overflow", "wide", "offset"),
    *("pick", "pair", "count", "constant"),
)
_MASKS = (
    *("none", "all", "holes", "dead_rows", "padding", "left_padding", "window", "lower"),
    *("lower_right", "padded_lower", "late", "one_dead_row"),
)
_MASK_TYPES = ("bool", "additive", "fp32", "causal_bias")
_CAPTURED = ("captured", "captured_bias")
_SIMPLE_MASKS = ("padding", "left_padding", "lower", "holes", "one_dead_row", "dead_rows", "late")
_SIMPLE_LAYOUTS = ("bshd", "padded", "cache", "stride2", "misaligned")
_INVALID_CALLS = ("none", "long_v", "short_v", "no_kv_heads", "long_mask", "short_mask", "causal_mask")
_CACHES = ("separate", "interleaved", "shared_rows", "heads_first")
_ROTATIONS = ("none", "half", "interleaved")
_MODELS = ("none", "modernbert", "llama", "llama_decode", "llama_static", "gpt2", "t5", "whisper", "unet", "dit")

# For axes of free text: a regular expression for the value, and how an error message describes it.
_FORMATS = {
    "mask_shape": ("(([b1]?[h1])?[q1])?[k1]", "bhqk, hqk, qk or k, with 1 for any letter (b11k)"),
    "grads": ("q?k?v?m?s?", "letters from qkvms, in that order"),
    **{f"{tensor}_repeats": ("b?h?l?d?", "letters from bhld, in that order") for tensor in TENSORS},
    "pattern": (r"|[0-9a-f]{12}\.[0-9]{1,12}", "as a capture names it, such as 3f2a9c01d4e7.0"),
    "data": ("|[0-9a-f]{12}", "as a capture names it, such as 3f2a9c01d4e7"),
    "offset": ("|end|-?[1-9][0-9]{0,8}", "end or a whole number other than 0"),
}


class Simplify(enum.IntEnum):
    """When the shrinker tries to simplify an axis."""

    NEVER = 0  # The axis is a size, which is bisected, or it follows from other axes.
    FIRST = 1  # The axis makes every check slower.
    NEXT = 2
    LAST = 3  # The axis describes something that an earlier step may have removed.


def dtype_name(given: Any) -> Any:
    """Returns our name for a torch dtype, or for a name such as FP32 or float16. Anything else comes back as it is."""
    name = str(given).lower().removeprefix("torch.")
    return name if name in DTYPES else _DTYPE_ALIASES.get(name, given)


@dataclass(frozen=True)
class Axis:
    """One row of the table. An axis has the type of its default, unless that is None."""

    default: Any
    prefix: str  # An id writes a value other than the default as this prefix and the value, or a flag's prefix alone.
    choices: Collection[Any] = ()
    from_capture: Collection[str] = ()  # Only a capture (recorded SDPA calls) can give the axis these further values.
    minimum: int = 0
    needs: str = ""  # The axis must keep its default unless the axis named here is set.
    simplify: Simplify = Simplify.FIRST
    simpler: tuple[Any, ...] = ()  # The shrinker tries the default, and then these.
    is_feature: bool = False  # SDPA has no such option, so a backend must declare that it supports the axis.
    phrase: str = ""  # Reports describe the feature in these words.
    after: str = ""  # In an id, the axis follows the axis named here, or by default the row above it.

    @property
    def type(self) -> type:
        return float if self.default is None else type(self.default)

    def checked(self, name: str, value: Any) -> Any:
        """Validates and normalizes a value, so that equal cases have equal ids."""
        if self.choices:
            if "fp32" in self.choices and value not in self.choices:
                value = dtype_name(value)
            if not isinstance(value, self.type) or value not in (*self.choices, *self.from_capture):
                raise CaseError(unknown(name, value, list(map(str, self.choices))))
        elif self.type is bool:
            return as_flag(name, value)
        elif self.type is int:
            power = 31 if self.is_feature else 63
            if type(value) is not int or not self.minimum <= value < 2**power:
                raise CaseError(f"{name} must be a whole number from {self.minimum} to 2^{power}, not {value!r}")
        elif self.type is float:
            if not isinstance(value, numbers.Real):
                raise CaseError(f"{name} must be a number, not {value!r}")
            return value + 0.0  # This turns an int into a float, and -0.0 into 0.0.
        elif name in _FORMATS and not (isinstance(value, str) and re.fullmatch(_FORMATS[name][0], value)):
            raise CaseError(f"{name} must be {_FORMATS[name][1]}, not {value!r}")
        return value


def axis(default: Any, prefix: str, choices: Collection[Any] = (), **more: Any) -> Any:
    return field(default=default, metadata={"axis": Axis(default, prefix, choices, **more)})


size = partial(axis, simplify=Simplify.NEVER)
feature = partial(axis, is_feature=True)


@dataclass(frozen=True, kw_only=True)
class DenseAxes:
    """The axes of one call on dense tensors, which every kind of problem has."""

    dtype: str = axis("fp32", "", tuple(DTYPES), simplify=Simplify.LAST)
    batch: int = size(2, "b")
    heads: int = size(3, "h", minimum=1)
    kv_heads: int = size(0, "hkv", minimum=1)  # 0 stands for `heads`.
    q_len: int = size(17, "lq")
    kv_len: int = size(17, "lk")  # In `Case.of`, the default is `q_len`.
    head_dim: int = size(16, "d")
    v_dim: int = size(0, "dv", minimum=1)  # 0 stands for `head_dim`.
    rank: int = axis(4, "rank", (2, 3, 4, 5), simplify=Simplify.NEXT)
    broadcast: str = axis("none", "broadcast:", tuple(BROADCASTS), simplify=Simplify.NEXT)
    huge: bool = axis(False, "huge")
    values: str = axis("normal", "values:", _VALUES, simplify=Simplify.NEVER)
    causal: bool = axis(False, "causal", simplify=Simplify.NEXT)
    scale: float | None = axis(None, "scale:", simplify=Simplify.NEXT, simpler=(0.5, -0.5))
    mask: str = axis("none", "mask:", _MASKS, from_capture=_CAPTURED, simplify=Simplify.NEXT, simpler=_SIMPLE_MASKS)
    pattern: str = axis("", "pattern:", simplify=Simplify.NEVER)
    window: int = size(0, "window")
    mask_type: str = axis("bool", "mtype:", _MASK_TYPES, needs="mask", simplify=Simplify.LAST, simpler=("additive",))
    mask_shape: str = axis("bhqk", "mshape:", needs="mask", simplify=Simplify.LAST)
    mask_fill: str = axis("-inf", "fill:", ("-inf", "min", "-1e9", "-1e4"), needs="mask", simplify=Simplify.LAST)
    and_causal: bool = feature(False, "andcausal", needs="mask")
    softcap: float = feature(0.0, "softcap:", phrase="a softcap")
    left: int = feature(-1, "left", minimum=-1, phrase="a window to the left")
    right: int = feature(-1, "right", minimum=-1, phrase="a window to the right")
    alibi: bool = feature(False, "alibi", phrase="ALiBi")
    sinks: bool = feature(False, "sinks", phrase="sinks")
    lse: bool = feature(False, "lse", phrase="a returned log-sum-exp")
    offset: str = feature("", "offset:", phrase="a causal offset")
    lengths: str = feature("none", "lengths:", ("none", "ragged", "empty"), phrase="key lengths")
    prescaled: bool = feature(False, "prescaled")
    compile_mode: str = feature("static", "compile:", ("static", "dynamic", "autotune"), phrase="a mode of compiling")
    block_mask: str = feature("full", "blockmask:", ("full", "broadcast", "indexed"), phrase="a shared BlockMask")
    same_bits: str = axis("none", "bits:", ("none", "backward", "batch", "padded", "decode"))
    replays: int = axis(0, "replays", simpler=(2,))
    fenced: bool = axis(False, "fenced", simplify=Simplify.NEXT)
    dropout: float = axis(0.0, "dropout:")
    invalid: str = axis("none", "invalid:", _INVALID_CALLS)
    grads: str = axis("", "grad:", simpler=("v", "q", "k", "m", "s", "qkv"))
    autograd: str = axis("plain", "autograd:", ("plain", "save_on_cpu", "func"), needs="grads")
    q_repeats: str = axis("", "qrep:", simplify=Simplify.LAST)
    k_repeats: str = axis("", "krep:", simplify=Simplify.LAST)
    v_repeats: str = axis("", "vrep:", simplify=Simplify.LAST)
    grad_out_repeats: str = axis("", "dorep:", needs="grads", simplify=Simplify.LAST)
    q_overlap: str = axis("", "qover:", simplify=Simplify.LAST)
    k_overlap: str = axis("", "kover:", simplify=Simplify.LAST)
    v_overlap: str = axis("", "vover:", simplify=Simplify.LAST)
    mask_overlap: str = axis("", "mover:", needs="mask", simplify=Simplify.LAST)
    grad_out_overlap: str = axis("", "doover:", needs="grads", simplify=Simplify.LAST)
    seed: int = axis(0, "seed", simplify=Simplify.LAST)
    data: str = axis("", "data:")


@dataclass(frozen=True, kw_only=True)
class OnnxAxes:
    """The options that only ONNX's Attention and RotaryEmbedding operators have."""

    mask_keys: int = feature(0, "mkeys", needs="mask", phrase="a short mask", after="and_causal")
    past: int = feature(0, "past", phrase="a past", after="lse")
    rotary: str = feature("none", "rotary:", _ROTATIONS, phrase="rotary embedding", after="lengths")
    rotary_dim: int = feature(0, "rdim", needs="rotary", phrase="a partial rotation")
    position_ids: bool = feature(False, "positions", needs="rotary")
    merged_heads: bool = feature(False, "mergedheads")
    scores: str = feature("none", "scores:", ("none", "raw", "capped", "masked", "weights"))
    softmax: str = feature("none", "softmax:", ("none", *DTYPES))
    opset: int = feature(0, "opset")


@dataclass(frozen=True, kw_only=True)
class PackedAxes:
    """A serving engine's requests, and how a kernel receives them. Only the first three axes affect values."""

    requests: str = feature("", "requests:", simplify=Simplify.NEVER, after="prescaled")
    prefix: int = feature(0, "prefix", phrase="a shared prefix")
    fp8_cache: bool = feature(False, "fp8cache", phrase="an fp8 cache")
    block: int = feature(0, "block", phrase="a paged cache")
    far: int = feature(0, "far", needs="block", phrase="blocks far into the cache")
    shuffled: bool = feature(False, "shuffled", needs="block", phrase="a shuffled block table")
    cache: str = feature("separate", "cache:", _CACHES, needs="block", phrase="a cache with other strides")
    fused: bool = feature(False, "fused", phrase="slices of fused tensors")
    flattened: bool = feature(False, "flattened", phrase="flattened requests")
    pad_tokens: int = feature(0, "pad", phrase="padding tokens")
    unused: str = feature("junk", "unused:", ("junk", "nan"), phrase="NaN in unused slots")
    host_excess: int = feature(0, "host", phrase="host lengths above the device's")


@dataclass(frozen=True, kw_only=True)
class ModelAxes:
    model: str = axis("none", "model:", _MODELS, simplify=Simplify.NEVER, after="dtype")


def _table() -> dict[str, Axis]:
    """Returns the rows of all four classes, in the order in which an id lists them."""
    rows: list[tuple[str, Axis]] = []
    position = 0
    for each in (*fields(DenseAxes), *fields(OnnxAxes), *fields(PackedAxes), *fields(ModelAxes)):
        row = each.metadata["axis"]
        if row.after:
            position = list(dict(rows)).index(row.after) + 1
        rows.insert(position, (each.name, row))
        position += 1
    for tensor, prefix in zip(TENSORS, ("q:", "k:", "v:", "m:", "do:"), strict=True):
        rows.append((f"{tensor}_layout", Axis("contiguous", prefix, simplify=Simplify.NEXT, simpler=_SIMPLE_LAYOUTS)))
    return dict(rows)


AXES = _table()
SIZES = ("batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim", "v_dim")
DEFAULTS = {name: row.default for name, row in AXES.items()}
AXIS_CHOICES = {name: tuple(row.choices) for name, row in AXES.items() if row.choices and row.type is str}
MASK_DEFAULTS = {name: DEFAULTS[name] for name in ("mask_type", "mask_shape", "mask_fill")}
