"""Describes a backend (an attention implementation) as plain data: its source, supported calls and conventions.

A problem is the mathematical description of one call. Its parameters, such as dtype and head_dim, are called axes.
"""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch

from sdpa_cases.axes import DEFAULTS
from sdpa_cases.features import KEYWORDS
from sdpa_cases.problem import Problem
from sdpa_harness.oracle.conventions import FORMATS, Conventions

COMPILE_FACTOR = 10  # A call that may compile gets this many times the timeout.
# The largest magnitude that a kernel must be able to represent, for each extreme distribution of input values.
_LARGEST_VALUE = {"overflow": 2**10, "negative_overflow": 2**10, "wide": 2**22, "constant": 2**18}
_NEAREST_DTYPES = {
    "fp16": ("bf16", "fp32", "fp64"),
    "bf16": ("fp16", "fp32", "fp64"),
    "fp32": ("fp16", "bf16", "fp64"),
    "fp64": ("fp32", "bf16", "fp16"),
}


class Unsupported(NamedTuple):
    what: str  # A case needs this, and the kernel lacks it.
    alternatives: Sequence[Mapping[str, Any]] = ()  # Changes of axes that avoid the need, the smallest first.


@dataclass(frozen=True, kw_only=True)
class Support:
    """The calls that a kernel supports. `@supports` and `@packed` document most fields. None means "not declared"."""

    dtypes: Collection[str] | None = None
    head_dims: Collection[int] | None = None
    masks: Collection[str] | None = None
    gqa: bool = True
    gradients: bool | None = None
    mask_gradient: bool = True
    sink_gradient: bool = True
    dropout: bool = True
    scale: bool = True
    invalid_calls: bool = False
    unusual_calls: bool | None = None
    replay: Literal["any", "uniform", "nothing"] = "nothing"
    packed: bool = False
    nan_in_unused: bool = True
    conventions: Conventions = field(default_factory=Conventions)
    features: tuple[str, ...] = ()  # These are the axes beyond SDPA's, such as softcap.
    limits: tuple[Callable[[Problem], Iterator[Unsupported]], ...] = ()  # These are further rules, mostly on shapes.

    def first_unsupported(self, problem: Problem) -> str | None:
        """Returns the first thing that the problem needs and the kernel lacks, or None."""
        return next((each.what for each in self.unsupported(problem)), None)

    def unsupported(self, problem: Problem) -> Iterator[Unsupported]:
        mask = "additive" if problem.mask_type == "fp32" else problem.mask_type
        if problem.causal:
            mask = "causal"
        if self.dtypes is not None and problem.dtype not in self.dtypes:
            yield Unsupported(f"dtype {problem.dtype}", _other_dtypes(problem, self.dtypes))
        for size in (problem.head_dim, problem.v_dim):
            if self.head_dims is not None and size not in self.head_dims:
                yield Unsupported(f"head dim {size}", _other_head_dims(problem, self.head_dims))
        if self.masks is not None and (problem.causal or problem.mask != "none") and mask not in self.masks:
            yield Unsupported(f"{mask} masks", () if mask == "causal_bias" else _other_masks(problem, self.masks))
        if mask == "causal_bias" and self.masks is None:  # A causal bias looks like a tensor, but holds no data.
            yield Unsupported("causal_bias masks")
        if self.conventions.unfused and problem.dtype == "fp16" and problem.values in _LARGEST_VALUE:
            yield Unsupported("scores beyond the range of fp16", [{"values": "large"}])
        if self.unusual_calls is False and problem.unusual_form and problem.unusual_form not in self.features:
            yield Unsupported(problem.unusual_form)
        if not self.gqa and problem.kv_heads != problem.heads:
            yield Unsupported("GQA", [{"kv_heads": problem.heads}])
        if self.gradients is False and problem.grads:
            yield Unsupported("gradients", [{"grads": ""}])
        if not self.mask_gradient and "m" in problem.grads:
            yield Unsupported("the mask's gradient", [{"grads": problem.grads.replace("m", "")}])
        if not self.sink_gradient and "s" in problem.grads:
            yield Unsupported("the sinks' gradient", [{"grads": problem.grads.replace("s", "")}])
        if not self.dropout and problem.dropout:
            yield Unsupported("dropout", [{"dropout": 0.0}])
        if not self.scale and problem.scale is not None:
            yield Unsupported("a scale", [{"scale": None}])
        if not self.invalid_calls and problem.invalid != "none":
            yield Unsupported("invalid calls")
        precision = self.conventions.precision
        if precision and FORMATS[precision].largest < _LARGEST_VALUE.get(problem.values, 0):
            yield Unsupported(f"values beyond the range of {precision}", [{"values": "large"}])
        for name in problem.features:
            if name not in self.features:
                yield Unsupported(name, [{name: DEFAULTS[name]}] if name in KEYWORDS else ())
        for limit in self.limits:
            yield from limit(problem)


BASIC_SUPPORT = Support(masks=("causal", "bool", "additive"), dropout=False, unusual_calls=False)
SLIDING_WINDOWS = ("left", "right", "lengths", "and_causal")  # These features hide keys by their position.


@dataclass(eq=False)
class BackendSpec:
    """The properties of a backend. Other code reads these, and never branches on a backend's name."""

    name: str = ""  # Only a built-in backend has a name, a description and a function_name.
    description: str = ""
    function_name: str = ""  # This `module:function` is imported on first use, and by a reproduction script.
    support: Support = BASIC_SUPPORT
    _: KW_ONLY
    function: Callable[..., Any] | None = None  # This is a user's own callable.
    keywords: set[str] | None = None  # These are its parameters, unless it accepts any keyword.
    suites: tuple[str, ...] = ()  # The backend runs on these test suites even if the user does not name it.
    runs_by_default: bool = False  # It runs on every suite that has no backends of its own.
    packages: tuple[str, ...] = ()  # A run records their versions.
    extra: str | None = None  # The pip extra of sdpa-harness that installs `packages`. If set, they are required.
    oldest_torch: str | None = None
    why_unusable: Callable[[torch.device], str | None] = lambda device: None  # This tests any further requirement.
    details: Callable[[], dict[str, str]] = dict  # A run also records these details, such as a source checksum.
    kernel_name: Callable[[torch.device], str | None] = lambda device: None  # This is recorded as the kernel that ran.
    forced_kernel: str | None = None  # The torch kernel that must run. A check fails if a different one does.
    sdpa_flag: str | None = None  # This member of torch's SDPBackend forces that kernel.
    is_plain_sdpa: bool = False  # It is a plain call of F.scaled_dot_product_attention.
    chooses_a_kernel: bool = False  # torch picks the kernel for each call.
    supports_every_call: bool = False
    time_factor: int = 1  # Each call gets this many times the timeout.
    replays_eagerly: bool = False  # Replay tests call it again instead of using a CUDA graph, even on a GPU.
    always_interprets: bool = False  # It turns Triton's interpreter on for its whole process, even on a GPU.

    @property
    def is_packed(self) -> bool:
        return self.support.packed

    @functools.cached_property
    def unguarded_support(self) -> Support:
        """`support` without the options that the function has no parameter for, unless a guard (wrapper) drops them."""
        support, keywords = self.support, self.keywords
        if keywords is None:
            return support
        masks = support.masks
        if not keywords >= {"is_causal", "attn_mask"}:
            parameters = {"causal": "is_causal", "bool": "attn_mask", "additive": "attn_mask"}
            masks = [kind for kind in (parameters if masks is None else masks) if parameters.get(kind) in keywords]
        gqa, dropout = support.gqa and "enable_gqa" in keywords, support.dropout and "dropout_p" in keywords
        return replace(support, masks=masks, gqa=gqa, dropout=dropout, scale="scale" in keywords)


def equal_head_dims(problem: Problem) -> Iterator[Unsupported]:
    if problem.v_dim != problem.head_dim:
        yield Unsupported("a V of another head dim", [{"v_dim": problem.head_dim}])


def _other_dtypes(problem: Problem, declared: Collection[str]) -> list[dict[str, Any]]:
    nearest = [{"dtype": dtype} for dtype in _NEAREST_DTYPES[problem.dtype] if dtype in declared]
    smaller = ({"mask_fill": "-1e4"}, {"values": "large"}, {"mask_fill": "-1e4", "values": "large"})  # These fit fp16.
    return [dtype | change for change in ({}, *smaller) for dtype in nearest]


def _other_head_dims(problem: Problem, declared: Collection[int]) -> list[dict[str, Any]]:
    """Returns the nearest supported head dims. V stays narrower, wider or equal to Q, as kernels branch on that."""
    if not problem.head_dim:
        return []

    def distance(pair: tuple[int, ...]) -> tuple[bool, float, float]:
        changes_order = (pair[0] > pair[1], pair[0] < pair[1]) != (sizes[0] > sizes[1], sizes[0] < sizes[1])
        return changes_order, abs(math.log(pair[0] / sizes[0])), abs(math.log(pair[1] / sizes[1]))

    sizes, usable = (problem.head_dim, problem.v_dim), [size for size in declared if size > 0]
    near = {each for size in sizes for each in heapq.nsmallest(3, usable, key=lambda each: abs(math.log(each / size)))}
    pairs = sorted(itertools.product(sorted(near), repeat=2), key=distance)
    return [{"head_dim": head_dim, "v_dim": v_dim} for head_dim, v_dim in pairs]


def _other_masks(problem: Problem, declared: Collection[str]) -> list[dict[str, Any]]:
    pattern = {"causal": False, "mask": "lower", "mask_shape": "qk"} if problem.causal else {}
    tensors = [pattern | {"mask_type": kind} for kind in ("bool", "additive") if kind in declared]
    is_like_causal = "causal" in declared and "lower" in problem.mask
    return [*tensors, {"mask": "none", "causal": is_like_causal}, {"causal": False, "left": -1}]
