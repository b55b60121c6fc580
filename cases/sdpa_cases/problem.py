"""Defines a problem: the mathematics of one attention call, apart from how its tensors lie in memory.

`Problem` derives shapes and other properties from the axes (parameters such as dtype and q_len), and checks that the
axes go together and are within the size limits. `Problem` itself is a plain call on dense tensors. Its subclasses, in
`kinds` and `packed`, have further axes of their own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from sdpa_cases.axes import AXES, BROADCASTS, DEFAULTS, SIZES, TENSORS, DenseAxes
from sdpa_cases.errors import CaseError, TooLarge, require

Shape = tuple[int, ...]

MAX_TENSOR_ELEMENTS = 2**27
MAX_SCORES = 2**32
MAX_HUGE_TENSOR_ELEMENTS = 2**34
MAX_HUGE_SCORES = 2**36
MAX_HUGE_HEAD_ELEMENTS = 2**24  # The reference reads all keys of a head at once.
MAX_DROPOUT_SCORES = 2**20
MAX_DROPOUT_KEYS = 4096
MAX_STEPS = 16

_HUGE_MASKS = ("none", "all", "holes", "padding", "left_padding")  # Any row of these masks can replace another.
_FEATURES = {name: row.default for name, row in AXES.items() if row.is_feature}
_NEEDS = {name: row.needs for name, row in AXES.items() if row.needs}
# For each value of the axis `lengths`: how many quarters of the keys the batch items have, in turn.
_QUARTERS_OF_KEYS = {"none": (4,), "ragged": (3, 1, 2, 4), "empty": (0, 3, 4, 1)}


@dataclass(frozen=True, kw_only=True)
class Problem(DenseAxes):
    """One attention call. `kinds.problem_of` makes a problem of the right class from any axes."""

    is_packed: ClassVar[bool] = False  # True for a batch of requests without padding, as a serving engine has.
    is_model: ClassVar[bool] = False  # True for a whole model, which makes SDPA calls of its own.
    function: ClassVar[str] = ""  # A user's own model comes from this function, named as `module:function`.
    why_no_layouts: ClassVar[str] = ""  # The error message for a layout, in a subclass that arranges its own memory.

    def __post_init__(self) -> None:
        axes = vars(self)  # The dataclass is frozen, so its fields are normalized through this dict.
        axes.update(kv_heads=self.kv_heads or self.heads, v_dim=self.v_dim or self.head_dim, offset=str(self.offset))
        require(self.v_dim != 0, "a head_dim of 0 needs a v_dim of at least 1")
        for name, value in axes.items():
            if value is not DEFAULTS[name] or name in SIZES:
                axes[name] = AXES[name].checked(name, value)
        if self.mask_type == self.dtype == "fp32":
            axes["mask_type"] = "additive"
        if self.mask_type == "causal_bias":
            axes["mask_shape"] = "qk"
        for check in (_check_dependent_axes, _check_mask, _check_sizes, _check_form, _check_values, _check_gradients):
            check(self)
        if self.dropout:
            _check_dropout(self)
        if self.invalid != "none":
            _check_invalid_call(self)
        if self.huge:
            _check_huge(self)
        if self.replays:
            _check_replays(self)
        if self.features:
            _check_features(self)
        if self.same_bits != "none":
            _check_same_bits(self)

    def axis(self, name: str) -> Any:
        """Returns the value of any axis. An axis that belongs to another kind of problem has its default."""
        return vars(self).get(name, DEFAULTS[name])

    @property
    def is_dense(self) -> bool:
        """Whether it is one call on dense tensors, whose layouts a case chooses."""
        return not (self.is_packed or self.is_model)

    @property
    def gradients(self) -> dict[str, str]:
        """The name of each gradient, with the tensor that it belongs to."""
        tensors = ({"m": "mask", "s": "sinks"}.get(letter, letter) for letter in self.grads)
        return {f"d{tensor}": tensor for tensor in tensors}

    @property
    def tensors(self) -> tuple[str, ...]:
        """The tensors that this problem supplies."""
        tensors = ("q", "k", "v") if self.mask == "none" else ("q", "k", "v", "mask")
        return (*tensors, "grad_out") if self.grads else tensors

    @property
    def mask_dtype(self) -> str:
        return {"additive": self.dtype, "causal_bias": "bool"}.get(self.mask_type, self.mask_type)

    def dtype_of(self, tensor: str) -> str:
        return {"mask": self.mask_dtype, "lse": "fp32", "sinks": "fp32"}.get(tensor, self.dtype)

    @property
    def softmax_dtype(self) -> str:
        """The dtype that the call asks for in the softmax. Kernels may use a more precise one."""
        return self.dtype if self.axis("softmax") == "none" else str(self.axis("softmax"))

    @property
    def is_rotated(self) -> bool:
        """Whether rotary embedding is applied to Q and K first."""
        return bool(self.axis("rotary") != "none")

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
        """The axes that SDPA lacks and that this problem sets, with their values."""
        axes = vars(self)
        return {name: axes[name] for name, default in _FEATURES.items() if axes.get(name, default) != default}

    @property
    def steps(self) -> Sequence["Problem"]:
        """The calls of a replay, which reuses its buffers with new values as a CUDA graph does, or the one call."""
        return [replace(self, replays=0, seed=self.seed + at) for at in range(self.replays)] or [self]

    @property
    def is_replay(self) -> bool:
        return bool(self.replays)

    @property
    def can_be_guarded(self) -> bool:
        """Whether a guard (a workaround that wraps one SDPA call) can apply."""
        return not (self.is_replay or self.is_packed) and self.same_bits == "none"

    @property
    def query_lengths(self) -> list[int]:
        """The number of queries in each batch item, not counting padding."""
        return [self.q_len] * self.batch

    @property
    def key_lengths(self) -> list[int]:
        quarters = _QUARTERS_OF_KEYS[self.lengths]
        return [-(-self.kv_len * quarters[item % len(quarters)] // 4) for item in range(self.batch)]

    @property
    def causal_offset(self) -> int | None:
        """The position of the first query among the keys. None if an item's last query lies at its last key."""
        return None if self.offset == "end" else int(self.offset or self.axis("past"))

    @property
    def side_outputs(self) -> dict[str, str]:
        """The name of each output besides `out`, with the tensor whose shape it has."""
        return {"lse": "lse"} if self.lse else {}

    @property
    def needs_much_memory(self) -> bool:
        return self.huge or bool(self.axis("far"))

    @property
    def is_captured(self) -> bool:
        """Whether building its tensors needs a capture (a recording of a program's SDPA calls)."""
        return bool(self.pattern or self.data)

    @property
    def effective_scale(self) -> float:
        return 1 / math.sqrt(self.head_dim or 1) if self.scale is None else self.scale

    @property
    def unusual_form(self) -> str | None:
        """The name of what makes the call valid for SDPA but unusual for a fused kernel, or None."""
        if self.rank != 4:
            return f"{self.rank}-D inputs"
        if self.broadcast != "none":
            return "a broadcast between Q and K or V"
        if self.is_empty:
            return "empty tensors"
        if not self.head_dim:
            return "a head dim of 0"
        if len(self.mask_shape) == 1:
            return "a 1-D mask"
        return "torch.func" if self.autograd == "func" else None

    def full_shape(self, tensor: str) -> Shape:
        """Returns the tensor's shape after broadcasting."""
        if tensor in ("k", "v"):
            return (self.batch, self.kv_heads, self.kv_len, self.head_dim if tensor == "k" else self.v_dim)
        if tensor == "sinks":
            return (1, self.heads, 1, 1)
        last = {"q": self.head_dim, "grad_out": self.v_dim, "mask": self.kv_len, "scores": self.kv_len, "lse": 1}
        return (self.batch, self.heads, self.q_len, last[tensor])

    def shape(self, tensor: str) -> Shape:
        """Returns the tensor's shape before broadcasting, in a call of rank 4."""
        if tensor == "mask":
            full = self.score_shape[-len(self.mask_shape) :]
            return tuple(1 if letter == "1" else size for letter, size in zip(self.mask_shape, full, strict=False))
        tensors, dims = BROADCASTS[self.broadcast]
        return _with_size_1(self.full_shape(tensor), dims) if tensor in tensors else self.full_shape(tensor)

    def passed_shape(self, tensor: str) -> Shape:
        """Returns the shape in which a kernel receives or returns the tensor."""
        if tensor == "lse":
            return self.score_shape[:3]
        return (self.heads,) if tensor == "sinks" else self.at_rank(self.shape(tensor))

    def at_rank(self, shape: Shape) -> Shape:
        """Converts a shape to the call's rank, by dropping leading dims or by splitting the batch in two."""
        if self.rank < 5 or len(shape) < 4:
            return shape[-self.rank :]
        inner = 1 if shape[0] % 2 else 2
        return (shape[0] // inner, inner, *shape[1:])

    def repeats(self, tensor: str) -> str:
        """Returns the dims, as letters of "bhld", along which the values of Q, K, V or grad_out do not change."""
        return "" if tensor == "mask" else str(getattr(self, f"{tensor}_repeats"))

    def overlap(self, tensor: str) -> str:
        """Returns a layout or "". Elements that share an address in that layout get equal values in every layout."""
        return str(getattr(self, f"{tensor}_overlap"))

    @property
    def repeats_or_overlaps(self) -> bool:
        return any(self.repeats(tensor) or self.overlap(tensor) for tensor in self.tensors)

    def distinct_shape(self, tensor: str) -> Shape:
        """Returns the tensor's shape, with size 1 for each dim along which its values repeat."""
        return self.shape(tensor) if tensor == "mask" else _with_size_1(self.shape(tensor), self.repeats(tensor))


def _with_size_1(shape: Shape, dims: str) -> Shape:
    return tuple(1 if letter in dims else size for letter, size in zip("bhld", shape, strict=True))


def _check_dependent_axes(problem: Problem) -> None:
    for name, needed in _NEEDS.items():
        if problem.axis(name) != DEFAULTS[name] and problem.axis(needed) == DEFAULTS[needed]:
            words = {"mask": "a mask", "block": "a block size"}.get(needed, needed)
            raise CaseError(f"{name} needs {words}")


def _check_sizes(problem: Problem) -> None:
    if problem.heads % problem.kv_heads:
        raise CaseError(f"kv_heads ({problem.kv_heads}) must divide heads ({problem.heads})")
    elements, scores, hint = MAX_TENSOR_ELEMENTS, MAX_SCORES, "; a larger case needs the axis huge"
    if problem.huge:
        elements, scores, hint = MAX_HUGE_TENSOR_ELEMENTS, MAX_HUGE_SCORES, ""
    shapes = [problem.full_shape(tensor) for tensor in TENSORS if tensor != "mask"]
    if problem.mask != "none":
        shapes.append(problem.shape("mask"))
    if max(map(math.prod, shapes)) > elements:
        raise TooLarge(f"a tensor may hold at most {elements:,} elements{hint}")
    if math.prod(problem.score_shape) > scores:
        raise TooLarge(f"batch * heads * q_len * kv_len may be at most {scores:,}{hint}")


def _check_mask(problem: Problem) -> None:
    if problem.mask != "none" and problem.causal:
        raise CaseError("SDPA takes either is_causal or a mask; the mask 'lower' spells out a causal one")
    require(problem.mask.startswith("captured") == bool(problem.pattern), "a captured mask and a pattern go together")
    require(problem.mask == "window" or not problem.window, "window needs the mask 'window'")
    if problem.mask_dtype == "bool" and problem.mask_fill != "-inf":
        raise CaseError("a bool mask has no fill; choose the mask type additive or fp32")
    if problem.mask_fill == "-1e9" and problem.mask_dtype == "fp16":
        raise CaseError("the mask fill -1e9 does not fit fp16; choose from -inf, min, -1e4")
    if problem.mask_type == "causal_bias":
        if problem.mask not in ("lower", "lower_right") or problem.mask_overlap or problem.invalid != "none":
            raise CaseError("the mask type causal_bias needs the mask 'lower' or 'lower_right', in a valid call")
        if problem.mask == "lower_right" and problem.q_len > problem.kv_len:
            raise CaseError("torch leaves the lower-right causal bias undefined for more queries than keys")


def _check_form(problem: Problem) -> None:
    require(problem.rank >= 4 or problem.batch == 1, "a rank below 4 has no batch dim, so it needs batch 1")
    require(problem.rank >= 3 or problem.heads == 1, "rank 2 has no head dim, so it needs heads 1")
    if problem.mask != "none" and len(problem.mask_shape) > problem.rank:
        raise CaseError(f"rank {problem.rank} needs a mask_shape of at most {problem.rank} dims")
    if problem.broadcast not in ("none", "kv_batch", "q_batch") and problem.kv_heads != problem.heads:
        raise CaseError(f"the broadcast {problem.broadcast} takes the place of GQA; leave kv_heads out")
    if problem.is_empty and (problem.values, problem.dropout, problem.broadcast) != ("normal", 0, "none"):
        raise CaseError("an empty tensor needs the values 'normal', no dropout and no broadcast")
    if not problem.head_dim and (problem.values != "normal" or problem.dropout or problem.grads not in ("", "v")):
        raise CaseError("a head_dim of 0 needs the values 'normal', no dropout, and no gradient but V's")


def _check_values(problem: Problem) -> None:
    if problem.values in ("wide", "constant") and problem.dtype == "fp16":
        raise CaseError(f"the values {problem.values!r} do not fit fp16")
    require(problem.scale is None or math.isfinite(problem.scale), "scale must be finite")
    if problem.data and (problem.values != "normal" or problem.dropout or problem.huge):
        raise CaseError("captured data goes with no other kind of values, no dropout and no huge case")


def _check_gradients(problem: Problem) -> None:
    if "m" in problem.grads and problem.mask_dtype == "bool":
        raise CaseError("the mask's gradient needs a mask of the type additive or fp32")
    require(problem.sinks or "s" not in problem.grads, "the sinks' gradient needs sinks")
    if problem.grads == "m" and problem.is_empty:
        raise CaseError("the output of an empty call does not depend on the mask, so grads needs one of q, k and v")


def _check_dropout(problem: Problem) -> None:
    require(0 < problem.dropout < 1, f"dropout must be at least 0 and below 1, not {problem.dropout}")
    # The weights that dropout kept are recovered with a one-hot V, which fails for tiny weights.
    if problem.mask_fill != "-inf" or set(problem.v_repeats) & set("ld") or problem.v_overlap:
        raise CaseError("dropout needs the mask fill -inf, and a V that neither overlaps nor repeats along l or d")
    if math.prod(problem.score_shape) > MAX_DROPOUT_SCORES or problem.kv_len > MAX_DROPOUT_KEYS:
        raise TooLarge(f"dropout supports at most {MAX_DROPOUT_KEYS:,} keys and {MAX_DROPOUT_SCORES:,} scores")


def _check_invalid_call(problem: Problem) -> None:
    if problem.kv_len < 3 or problem.grads or problem.dropout:
        raise CaseError("an invalid call needs at least 3 keys, no grads and no dropout")
    require(not problem.unusual_form, f"an invalid call does not go with {problem.unusual_form}")
    if problem.invalid.endswith("mask") and (problem.mask == "none" or not problem.mask_shape.endswith("k")):
        raise CaseError(f"the invalid call {problem.invalid} needs a mask with a key dim")


def _check_huge(problem: Problem) -> None:
    refusal = "a huge case does not go with"
    require(not problem.unusual_form, f"{refusal} {problem.unusual_form}")
    require(problem.values == "normal", f"{refusal} the values {problem.values!r}")
    require(problem.mask in _HUGE_MASKS, f"{refusal} the mask {problem.mask!r}")
    require("m" not in problem.grads, f"{refusal} the mask's gradient")
    require(not problem.dropout, f"{refusal} dropout")
    require(not problem.fenced, f"{refusal} a fence")
    require(problem.invalid == "none", f"{refusal} an invalid call")
    require(not problem.repeats_or_overlaps, f"{refusal} repeats or overlaps")
    limit = MAX_HUGE_HEAD_ELEMENTS
    if problem.heads // problem.kv_heads * problem.kv_len * max(problem.head_dim, problem.v_dim) > limit:
        raise TooLarge(f"in a huge case, heads / kv_heads * kv_len * head_dim may be at most {limit:,}")


def _check_replays(problem: Problem) -> None:
    require(2 <= problem.replays <= MAX_STEPS, f"replays must be from 2 to {MAX_STEPS}, not {problem.replays}")
    special = problem.features or problem.unusual_form or problem.huge or problem.dropout or problem.data
    if special or (problem.invalid, problem.autograd) != ("none", "plain"):
        raise CaseError("replays need a plain SDPA call, without dropout or captured data")


def _check_same_bits(problem: Problem) -> None:
    kind = problem.same_bits
    has_features = problem.softcap or problem.alibi or problem.sinks or max(problem.left, problem.right) >= 0
    is_special = problem.unusual_form or problem.huge or problem.dropout or problem.is_replay or problem.is_captured
    if has_features or is_special or problem.invalid != "none" or (problem.features and not problem.is_packed):
        raise CaseError("same_bits needs a plain call, without features, dropout or captured data")
    is_prefill = problem.causal and problem.batch == 1 and problem.q_len == problem.kv_len > 1
    is_padded = problem.mask == "padding" and problem.mask_shape.endswith("k") and problem.mask_fill == "-inf"
    has_padding = problem.axis("host_excess") if problem.is_packed else is_prefill or is_padded
    is_met, need = {
        "backward": (problem.grads, "grads"),
        "batch": (problem.batch > 1 and problem.mask == "none", "a batch of two or more, and no mask"),
        "padded": (has_padding, "one causal prompt, the mask 'padding', or requests with host_excess"),
        "decode": (is_prefill, "one causal prompt"),
    }[kind]
    require(is_met, f"same_bits {kind} needs {need}")


def _check_features(problem: Problem) -> None:
    unusual = problem.unusual_form not in (None, "a 1-D mask") or problem.autograd == "func"
    if unusual or problem.huge or problem.dropout or problem.invalid != "none" or problem.mask_type == "causal_bias":
        feature, *_ = problem.features
        raise CaseError(f"{feature} goes with no huge, unusual or invalid call, dropout or causal bias")
    require(0 <= problem.softcap < math.inf, "softcap needs a finite number above 0")
