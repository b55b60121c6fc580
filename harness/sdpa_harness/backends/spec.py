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

from sdpa_cases import Case
from sdpa_cases.axes import DEFAULTS
from sdpa_cases.features import KEYWORDS
from sdpa_cases.layouts import LAYOUTS, element_bytes
from sdpa_cases.packed import PackedProblem, format_requests, has_uniform_queries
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

    signature: str | None = None
    dim_order: str = "bhsd"
    dtypes: Collection[str] | None = None
    head_dims: Collection[int] | None = None
    equal_head_dims: bool = False
    equal_lengths: bool = False
    length_multiple: int = 1
    decode_only: bool = False
    contiguous: bool | Literal["last_dim"] = False
    masks: Collection[str] | None = None
    causal_only: bool = False
    gqa: bool | None = None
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
    block_sizes: Collection[int] | None = None
    window: bool = True
    softcap: bool = True
    propagates_nan: bool = True
    deterministic: bool = False
    batch_invariant: bool = False
    conventions: Conventions = field(default_factory=Conventions)
    features: tuple[str, ...] = ()  # These are the axes beyond SDPA's, such as softcap.
    limits: tuple[Callable[[Problem], Iterator[Unsupported]], ...] = ()  # These are further rules, mostly on shapes.

    def first_unsupported(self, problem: Problem) -> str | None:
        """Returns the first thing that the problem needs and the kernel lacks, or None."""
        return next((each.what for each in self.unsupported(problem)), None)

    def first_unsupported_in(self, case: Case) -> str | None:
        return next((each.what for each in self.unsupported_in(case)), None)

    def unsupported_in(self, case: Case) -> Iterator[Unsupported]:
        yield from self.unsupported_layouts(case)
        yield from self.unsupported(case.problem)

    def unsupported_layouts(self, case: Case) -> Iterator[Unsupported]:
        if not (self.contiguous and case.problem.is_dense):
            return
        for tensor, placement in case.placements().items():
            layout = "bshd" if self.dim_order == "bshd" and tensor != "mask" else "contiguous"
            change = {f"{tensor}_layout": layout} | ({} if tensor == "mask" else {f"{tensor}_repeats": ""})
            if self.contiguous == "last_dim":
                if placement.strides[-1] != 1:
                    yield Unsupported("a last stride other than 1", [change])
                continue
            rank = len(placement.shape)
            new = LAYOUTS[layout]((1,) * (4 - rank) + placement.shape)
            if placement.strides != new.strides[-rank:] or placement.offset * element_bytes(case.problem, tensor) % 16:
                yield Unsupported("tensors that are not contiguous", [change])

    def unsupported(self, problem: Problem) -> Iterator[Unsupported]:
        mask = "additive" if problem.mask_type == "fp32" else problem.mask_type
        if problem.causal:
            mask = "causal"
        if self.dtypes is not None and problem.dtype not in self.dtypes:
            yield Unsupported(f"dtype {problem.dtype}", _other_dtypes(problem, self.dtypes))
        for size in (problem.head_dim, problem.v_dim):
            if self.head_dims is not None and size not in self.head_dims:
                yield Unsupported(f"head dim {size}", _other_head_dims(problem, self.head_dims))
        if self.equal_head_dims and problem.v_dim != problem.head_dim:
            yield Unsupported("a V of another head dim", [{"v_dim": problem.head_dim}])
        if self.masks is not None and (problem.causal or problem.mask != "none") and mask not in self.masks:
            yield Unsupported(f"{mask} masks", () if mask == "causal_bias" else _other_masks(problem, self.masks))
        if mask == "causal_bias" and self.masks is None:  # A causal bias looks like a tensor, but holds no data.
            yield Unsupported("causal_bias masks")
        if self.causal_only and not problem.is_causal:
            yield Unsupported("calls that are not causal", [{"mask": "none", "causal": True}])
        if self.dim_order == "bshd" and problem.rank != 4:
            yield Unsupported(f"{problem.rank}-D inputs")
        if self.conventions.unfused and problem.dtype == "fp16":
            if problem.values in _LARGEST_VALUE:
                yield Unsupported("scores beyond the range of fp16", [{"values": "large"}])
            # With equal features in grad_out, each term of dP has one sign, and may be as large as 400.
            if problem.values == "offset" and "d" in problem.grad_out_repeats and problem.v_dim > 128:
                yield Unsupported("a gradient of the weights beyond the range of fp16", [{"values": "large"}])
        if self.unusual_calls is False and problem.unusual_form and problem.unusual_form not in self.features:
            yield Unsupported(problem.unusual_form)
        if self.gqa is False and problem.kv_heads != problem.heads:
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
        if isinstance(problem, PackedProblem):
            yield from self._unsupported_requests(problem)
        if self.equal_lengths or self.decode_only or self.length_multiple > 1:
            yield from self._unsupported_lengths(problem)
        for limit in self.limits:
            yield from limit(problem)

    def _unsupported_requests(self, problem: PackedProblem) -> Iterator[Unsupported]:
        if problem.unused == "nan" and not self.nan_in_unused:
            yield Unsupported("NaN in unused slots")
        is_uniform = problem.flattened or has_uniform_queries(problem.requests)
        if problem.is_replay and self.replay != "any" and (self.replay == "nothing" or not is_uniform):
            yield Unsupported("this replay")
        if problem.left >= 0 and not self.window:
            yield Unsupported("a window", [{"left": -1}])
        if problem.softcap and not self.softcap:
            yield Unsupported("a softcap", [{"softcap": 0.0}])
        if self.contiguous is True and (problem.fused or problem.cache != "separate"):
            yield Unsupported("tensors that are not contiguous", [{"fused": False, "cache": "separate"}])
        if self.decode_only and problem.pad_tokens and not problem.flattened:
            yield Unsupported("padding tokens", [{"pad_tokens": 0}])
        if problem.flattened and (self.equal_lengths or self.length_multiple > 1):
            yield Unsupported("flattened requests", [{"flattened": False}])
        if self.block_sizes is not None and problem.block not in (sizes := self.block_sizes or [0]):
            nearest = sorted(sizes, key=lambda size: abs(math.log(size / (problem.block or 16))) if size else math.inf)
            what = f"blocks of {problem.block}" if problem.block else "K and V without blocks"
            yield Unsupported(what, [{"block": size} for size in nearest])

    def _unsupported_lengths(self, problem: Problem) -> Iterator[Unsupported]:
        limits = {
            "other than one query": self.decode_only,
            "Lq != Lk": self.equal_lengths,
            f"a length that is no multiple of {self.length_multiple}": self.length_multiple > 1,
        }
        what = " or ".join(name for name, is_declared in limits.items() if is_declared)
        if isinstance(problem, PackedProblem):
            steps = ([self._nearest_lengths(*each) for each in step] for step in problem.requests_by_step)
            if not problem.flattened and (requests := format_requests(steps)) != problem.requests:
                yield Unsupported(what, [{"requests": requests}])
            return
        q_len, kv_len = self._nearest_lengths(problem.q_len, problem.kv_len)
        if (q_len, kv_len) != (problem.q_len, problem.kv_len):
            change: dict[str, Any] = {"q_len": q_len, "kv_len": kv_len}
            if self.decode_only and self.conventions.causal == "top_left" and not self.causal_only:
                change["causal"] = False  # Its one query would see only the first key.
            yield Unsupported(what, [change])

    def _nearest_lengths(self, queries: int, keys: int) -> tuple[int, int]:
        """Equal lengths keep the number of scores, and so the cost. Rounding up keeps a second tile."""
        if self.equal_lengths and queries != keys:
            queries = keys = math.isqrt(queries * keys)
        if self.decode_only:
            keys = keys or 1
        queries, keys = (length + -length % self.length_multiple for length in (queries, keys))
        return 1 if self.decode_only else queries, keys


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
    adaptation: dict[str, Any] | None = None  # `with_sdpa_signature` has wrapped it, with these keywords.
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
        gqa = support.gqa if "enable_gqa" in keywords else False
        dropout = support.dropout and "dropout_p" in keywords
        return replace(support, masks=masks, gqa=gqa, dropout=dropout, scale="scale" in keywords)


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
