"""Defines `@supports` and `@packed`, with which users declare what their kernel takes and what it promises."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, TypeVar, cast

from sdpa_cases.axes import DTYPES, dtype_name
from sdpa_cases.errors import as_flag, require, require_choice
from sdpa_cases.features import KEYWORDS
from sdpa_harness.backends.sdpa_signature import signature_of
from sdpa_harness.backends.spec import Support
from sdpa_harness.oracle.conventions import Conventions

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

_SUPPORTS, _PACKED = "_sdpa_harness_supports", "_sdpa_harness_packed"
_LISTS = ("dtypes", "head_dims", "masks", "block_sizes")
_OPTIONAL = (
    *_LISTS,
    "gqa",
    "gradients",
    "unusual_calls",
    "precision",
    "causal",
    "dim_order",
    "signature",
    "equal_head_dims",
)
_CHOICES: dict[str, tuple[str, ...]] = {
    "signature": ("flash_attn",),
    "dim_order": ("bhsd", "bshd"),
    "masks": ("causal", "bool", "additive", "causal_bias"),
    "dtypes": tuple(DTYPES),
}
# flash-attn's signature stands for these declarations, unless others are given.
_FLASH_ATTN = {
    "dim_order": "bshd",
    "causal": "bottom_right",
    "masks": ("causal",),
    "gqa": True,
    "unusual_calls": False,
    "equal_head_dims": True,
}


def supports(
    *,
    signature: Literal["flash_attn"] | None = None,
    dim_order: Literal["bhsd", "bshd"] | None = None,
    dtypes: Collection[object] | None = None,
    head_dims: Collection[int] | None = None,
    equal_head_dims: bool | None = None,
    equal_lengths: bool = False,
    length_multiple: int = 1,
    decode_only: bool = False,
    contiguous: bool | Literal["last_dim"] = False,
    masks: Collection[str] | None = None,
    causal_only: bool = False,
    gqa: bool | None = None,
    gradients: bool | None = None,
    mask_gradient: bool = True,
    sink_gradient: bool = True,
    dropout: bool = True,
    invalid_calls: bool = False,
    unusual_calls: bool | None = None,
    replay: bool = False,
    precision: str | None = None,
    unfused: bool = False,
    flushes_fp16: bool = False,
    truncates_bf16: bool = False,
    causal: Literal["top_left", "bottom_right"] | None = None,
    empty_rows: Literal["zeros", "mean", "undefined"] = "zeros",
    propagates_nan: bool = True,
    deterministic: bool = True,
    batch_invariant: bool = False,
) -> Callable[[Kernel], Kernel]:
    """Declare which calls a kernel supports and which conventions it follows. Other calls are `unsupported`.

    Where a built-in suite holds such a call, the nearest one that the kernel supports is checked too.

    Args:
        signature: "flash_attn" for the keywords, order of dims and causal corner of `flash_attn_func`.
        dim_order: "bshd" if Q, K, V and the output are (batch, length, heads, head dim).
        dtypes: torch dtypes, or the names fp16, bf16, fp32 and fp64.
        head_dims: sizes that the last dim of Q, K and V may have.
        equal_head_dims: whether V must have Q's head dim.
        equal_lengths: whether there must be as many queries as keys.
        length_multiple: the numbers of queries and keys must be multiples of this.
        decode_only: whether each request must have exactly one query.
        contiguous: True if all tensors must be laid out as new ones are; "last_dim" if their last stride must be 1.
        masks: any of "causal", "bool", "additive" and "causal_bias". The last is passed only if it is named.
        causal_only: whether every call must be causal.
        gqa: whether K and V may have fewer heads than Q. Unless declared, that needs a parameter `enable_gqa`.
        gradients: whether it has a backward. If declared True, an output without a gradient fails.
        mask_gradient: whether its backward includes an additive mask.
        sink_gradient: whether its backward includes the sinks.
        dropout: whether it supports `dropout_p`.
        invalid_calls: True asks for the cases that are invalid calls, on which it must raise.
        unusual_calls: whether it supports inputs that are not 4-D, are empty or broadcast, a 1-D mask, and
            torch.func. Unless declared, any exception declines them.
        replay: whether a CUDA or HIP graph can capture it, and replay it on changed values.
        precision: the format in which an approximate kernel multiplies: tf32, fp16, bf16, fp8, fp8_e5m2 or int8.
        unfused: whether it keeps its scores and weights in the inputs' dtype, as a model's eager attention does.
        flushes_fp16: whether its matrix products read fp16 subnormals as 0.
        truncates_bf16: whether it rounds toward zero when it converts to bf16.
        causal: the corner of the score matrix through which the diagonal of `is_causal` runs. SDPA's is top_left.
        empty_rows: what a query that sees no key gets: zeros, the mean of V, or anything.
        propagates_nan: whether NaN in an input reaches the output.
        deterministic: whether its gradients repeat bit for bit if it accepts torch's strict deterministic mode.
            With False, its output may vary within the budget too.
        batch_invariant: whether a request gets the same bits alone, in a batch, padded, and in prefill and decode.
    """
    fields = _checked(dict(locals()))
    return _declaring(_SUPPORTS, **fields | {"replay": "any" if replay else "nothing"})


def packed(
    *,
    replay: Literal["any", "uniform", "nothing"] = "nothing",
    nan_in_unused: bool = True,
    backward: bool = False,
    block_sizes: Collection[int] | None = None,
    window: bool = True,
    softcap: bool = True,
) -> Callable[[Kernel], Kernel]:
    """Declare a kernel for packed requests: `kernel(query, key, value, out, batch)`, which writes to `out`.

    If it has a method or attribute `prepare`, that is called with the batch before each step, outside any graph.
    It gets the keywords `sinks`, `alibi_slopes`, `return_lse`, `k_scale` and `v_scale` if its signature names them.

    Args:
        replay: what a captured call can be replayed on: any split of the tokens, only batches whose requests all have
            the same number of queries, or nothing.
        nan_in_unused: whether it tolerates NaN in unused slots and padding tokens, or only finite garbage.
        backward: whether autograd can differentiate what it writes to `out`.
        block_sizes: the sizes that the blocks of a paged cache may have. 0 stands for K and V without blocks.
        window: whether it supports `batch.window`.
        softcap: whether it supports `batch.softcap`.
    """
    require_choice("replay", replay, ("any", "uniform", "nothing"))
    fields = _checked({name: given for name, given in locals().items() if name != "replay"})
    return _declaring(_PACKED, packed=True, replay=replay, gradients=fields.pop("backward"), **fields)


def _checked(keywords: dict[str, Any]) -> dict[str, Any]:
    """Returns the keywords that are declared, in their normal form."""
    fields = {name: given for name, given in keywords.items() if given is not None or name not in _OPTIONAL}
    for name, given in fields.items():
        if name in _LISTS:
            if isinstance(given, str) or not isinstance(given, Collection):
                raise TypeError(f"{name} must be a list, such as [{given!r}]")
            fields[name] = tuple(map(dtype_name, given) if name == "dtypes" else given)
            for each in fields[name]:
                if name in _CHOICES:
                    require_choice({"masks": "mask kind", "dtypes": "dtype"}[name], str(each), _CHOICES[name])
                else:
                    require(isinstance(each, int) and each >= 0, f"{name} takes whole numbers, not {each!r}")
        elif name in _CHOICES:
            require_choice(name, given, _CHOICES[name])
        elif name == "length_multiple":
            require(type(given) is int and given > 0, f"length_multiple takes a whole number above 0, not {given!r}")
        elif name == "precision":
            fields[name] = dtype_name(given)
        elif name not in ("causal", "empty_rows") and (name, given) != ("contiguous", "last_dim"):
            fields[name] = as_flag(name, given)
    if fields.get("decode_only") and fields.get("equal_lengths"):
        raise ValueError("decode_only means one query for any number of keys, so it does not go with equal_lengths")
    _conventions(dict(fields))  # This raises for a wrong name.
    return fields


def _conventions(fields: dict[str, Any]) -> Conventions:
    """Moves the conventions out of the fields."""
    return Conventions(**{name: fields.pop(name) for name in vars(Conventions()) if name in fields})


def _declaring(attribute: str, **fields: Any) -> Callable[[Kernel], Kernel]:
    def declare(kernel: Kernel) -> Kernel:
        try:
            setattr(kernel, attribute, fields)
        except AttributeError:  # A method, such as `Function.apply`, takes no attribute.
            return declare(cast(Kernel, functools.partial(kernel)))
        return kernel

    return declare


def attribute_of(kernel: object, name: str, default: object = None) -> Any:
    """Returns the kernel's attribute. A partial that lacks it inherits it from the function inside."""
    if isinstance(kernel, functools.partial):
        default = attribute_of(kernel.func, name, default)
    return getattr(kernel, name, default)


def declared_support(kernel: Callable[..., Any], further: Mapping[str, Any] | None = None) -> Support:
    """Returns what `@supports`, `@packed` and `further` declare, with the features that the signature names."""
    fields = {"deterministic": True, **attribute_of(kernel, _SUPPORTS, {}), **attribute_of(kernel, _PACKED, {})}
    fields |= further or {}
    if fields.get("signature"):
        fields = _FLASH_ATTN | fields
    conventions = _conventions(fields)
    return Support(**fields, conventions=conventions, features=named_features(kernel))


def named_features(kernel: Callable[..., Any]) -> tuple[str, ...]:
    """Returns the features (such as softcap) whose keywords the kernel takes."""
    parameters = signature_of(kernel).parameters.values()
    named = {each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    return tuple(feature for feature, needed in KEYWORDS.items() if named.issuperset(needed))
