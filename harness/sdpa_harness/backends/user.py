"""Lets a user's kernel declare which calls it takes and which conventions it follows.

Wraps a user's own callable as a backend.

Defines the base of built-in backends that reach another library, or torch's compiler, through a function.
"""

import contextlib
import functools
import importlib.util
import inspect
import pkgutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import torch
from torch.nn import Module

from sdpa_cases.axes import DTYPES, dtype_name
from sdpa_cases.errors import as_flag, require_choice
from sdpa_cases.operands.features import KEYWORDS, keywords
from sdpa_cases.operands.tensors import Inputs
from sdpa_cases.operands.values import feature_keywords
from sdpa_cases.problem import Problem
from sdpa_harness.backends.base import Answer, Declined, SdpaBackend
from sdpa_harness.backends.support import Support
from sdpa_harness.devices import is_out_of_memory
from sdpa_harness.errors import one_line, words_of
from sdpa_harness.guards.calls import Attention, Guard
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.results.records import Finding

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

_ATTRIBUTE = "_sdpa_harness_support"
_MASK_KINDS = ("causal", "bool", "additive", "causal_bias")


def named_parameters(kernel: Callable[..., Any]) -> set[str]:
    """Returns the keywords that the kernel's signature names. A module or a decorator is looked through."""
    with contextlib.suppress(ValueError, TypeError):
        parameters = inspect.signature(kernel.forward if isinstance(kernel, Module) else kernel).parameters.values()
        return {each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    return set()


def named_features(kernel: Callable[..., Any]) -> tuple[str, ...]:
    named = named_parameters(kernel)
    return tuple(feature for feature, keywords in KEYWORDS.items() if named.issuperset(keywords))


def supports(
    *,
    dtypes: Collection[object] | None = None,
    head_dims: Collection[int] | None = None,
    masks: Collection[str] | None = None,
    gqa: bool = True,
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
    causal: Literal["top_left", "bottom_right"] = "top_left",
    empty_rows: Literal["zeros", "mean", "undefined"] = "zeros",
) -> Callable[[Kernel], Kernel]:
    """Declare what a kernel takes and which conventions it follows. Other calls are `unsupported`.

    Where a built-in suite holds such a call, the nearest one that the kernel takes is checked too.

    Args:
        dtypes: torch dtypes, or the names fp16, bf16, fp32 and fp64.
        head_dims: sizes that the last dim of Q, K and V may have.
        masks: any of "causal", "bool", "additive" and "causal_bias". The last is passed only if it is named.
        gqa: whether K and V may have fewer heads than Q.
        gradients: whether it has a backward. If declared True, an output without a gradient fails.
        mask_gradient: whether its backward includes an additive mask.
        sink_gradient: whether its backward includes the sinks.
        dropout: whether it takes `dropout_p`.
        invalid_calls: True asks for the cases that are invalid calls, on which it must raise.
        unusual_calls: whether it takes inputs that are not 4-D, are empty or broadcast, a 1-D mask, and torch.func.
            Unless declared, any exception declines them.
        replay: whether a CUDA or HIP graph can capture it, and replay it on changed values.
        precision: the format in which an approximate kernel multiplies: tf32, fp16, bf16, fp8, fp8_e5m2 or int8.
        unfused: whether it keeps its scores and weights in the inputs' dtype, as a model's eager attention does.
        flushes_fp16: whether its matrix products read fp16 subnormals as 0.
        truncates_bf16: whether it rounds toward zero when it converts to bf16.
        causal: the corner of the score matrix through which the diagonal of `is_causal` runs.
        empty_rows: what a query that sees no key gets: zeros, the mean of V, or anything.
    """
    for name, given in (("dtypes", dtypes), ("head_dims", head_dims), ("masks", masks)):
        if given is not None and (isinstance(given, str) or not isinstance(given, Collection)):
            raise TypeError(f"{name} must be a list, such as [{given!r}]")
    for mask in masks or ():
        require_choice("mask kind", mask, _MASK_KINDS)
    support = Support(
        dtypes=None if dtypes is None else tuple(map(_dtype_name, dtypes)),
        head_dims=None if head_dims is None else tuple(head_dims),
        masks=None if masks is None else tuple(masks),
        gqa=gqa,
        gradients=gradients,
        mask_gradient=mask_gradient,
        sink_gradient=sink_gradient,
        dropout=dropout,
        invalid_calls=invalid_calls,
        unusual_calls=unusual_calls,
        replay=replay,
        conventions=Conventions(
            causal=causal,
            empty_rows=empty_rows,
            precision=dtype_name(precision),
            unfused=as_flag("unfused", unfused),
            flushes_fp16=as_flag("flushes_fp16", flushes_fp16),
            truncates_bf16=as_flag("truncates_bf16", truncates_bf16),
        ),
    )
    flags = ("gqa", "gradients", "mask_gradient", "sink_gradient", "dropout", "invalid_calls", "unusual_calls")
    for name in (*flags, "replay"):
        if getattr(support, name) is not None:
            as_flag(name, getattr(support, name))

    def declare(kernel: Kernel) -> Kernel:
        setattr(kernel, _ATTRIBUTE, support)
        return kernel

    return declare


def declared_support(kernel: Callable[..., Any]) -> Support:
    support: Support = declaration(kernel, _ATTRIBUTE) or Support()
    return support


def declaration(kernel: object, attribute: str) -> Any:
    """Returns the kernel's attribute, or None. A partial that lacks it inherits it from the function inside."""
    inner = declaration(kernel.func, attribute) if isinstance(kernel, functools.partial) else None
    return getattr(kernel, attribute, inner)


def _dtype_name(dtype: object) -> str:
    name = str(dtype_name(dtype))
    require_choice("dtype", name, DTYPES)
    return name


class UserBackend(SdpaBackend):
    def __init__(self, function: Attention) -> None:
        self._function = function
        features = (name for name in named_features(function) if name != "fp8_cache")
        self.support = replace(declared_support(function), features=tuple(features))
        self._keywords = _accepted_keywords(function)

    @functools.cached_property
    def takes(self) -> Support:
        if (named := self._keywords) is None:
            return self.support
        support = self.support
        kinds = ("causal",) * ("is_causal" in named) + ("bool", "additive") * ("attn_mask" in named)
        masks = tuple(kind for kind in kinds if support.masks is None or kind in support.masks)
        return replace(
            support,
            masks=support.masks if named >= {"is_causal", "attn_mask"} else masks,
            gqa=support.gqa and "enable_gqa" in named,
            dropout=support.dropout and "dropout_p" in named,
            scale="scale" in named,
        )

    def lacks(self, feature: str) -> str:
        return f"has no parameter {KEYWORDS[feature][0]}" if feature in KEYWORDS else super().lacks(feature)

    def run(self, problem: Problem, inputs: Inputs, guard: Guard | None, answer: Answer, *, interleave: bool) -> None:
        self.require_features(problem)
        # A declaration speaks of the bare kernel, and the checks with a guard on are paired with those without.
        if objection := self.support.objection(problem):
            raise Declined(f"declares no support for {objection}")
        try:
            super().run(problem, inputs, guard, answer, interleave=interleave)
        except Exception as error:
            # Few kernels are written for unusual calls, and one that raises on them has done no harm.
            expected = problem.unusual_form and self.support.unusual_calls is None
            if not expected or isinstance(error, Declined) or is_out_of_memory(error):
                raise
            raise Declined(f"raised on {problem.unusual_form}. {one_line(error)}") from error

    def attention(self, answer: Answer, problem: Problem) -> Attention:
        features = keywords(problem)

        def call(*tensors: Any, **options: Any) -> torch.Tensor:
            options |= features
            if self._keywords is not None and (unknown := options.keys() - self._keywords):
                raise Declined(f"has no parameter {', '.join(sorted(unknown))}")
            with declining():
                return without_lse(self._function(*tensors, **options), problem, answer)

        return call

    def backward(self, out: torch.Tensor, leaves: dict[str, torch.Tensor], grad_out: torch.Tensor) -> dict[str, Any]:
        if not out.requires_grad and not self.support.gradients:
            raise Declined("its output has no gradient")
        with declining():
            return super().backward(out, leaves, grad_out)


def without_lse(returned: Any, problem: Problem, answer: Answer) -> torch.Tensor:
    """Returns the output, and puts the log-sum-exp into the answer. One that is missing is judged as None."""
    if problem.lse:
        is_pair = isinstance(returned, tuple | list) and len(returned) == 2
        returned, answer.outputs["lse"] = returned if is_pair else (returned, None)
    return returned  # type: ignore[no-any-return]


@contextmanager
def declining() -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise Declined(words_of(error) or "raised NotImplementedError") from error


def _accepted_keywords(function: Attention) -> set[str] | None:
    """Returns the function's parameter names, or None if it takes any keyword or has no signature."""
    with suppress(ValueError, TypeError):
        parameters = inspect.signature(function, follow_wrapped=False).parameters
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
            return set(parameters)
    return None


PLAIN_CALLS = Support(masks=("causal", "bool", "additive"), dropout=False, unusual_calls=False)
WINDOWS = ("left", "right", "lengths", "and_causal")
COMPILE_FACTOR = 10  # A call that may compile gets this many times the timeout.


@dataclass(eq=False)
class LibraryBackend(UserBackend):
    """A backend whose function is imported on its first call, so the library need not be installed until then."""

    name: str = field()
    description: str = field()
    function_name: str = field()
    support: Support = PLAIN_CALLS
    suites: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    extra: str | None = None  # This extra of ours installs the packages.
    oldest_torch: str = "2.4"
    needs_cuda: bool = False
    why_not_on_accelerator: Callable[[torch.device], str | None] = lambda device: None
    time_factor = COMPILE_FACTOR
    _keywords = None

    def lacks(self, feature: str) -> str:
        return f"has no {feature}"

    def why_unavailable(self, device: torch.device) -> str | None:
        if missing := [name for name in self.packages if not importlib.util.find_spec(name)]:
            return f"needs {missing[0]}: pip install 'sdpa-harness[{self.extra}]'"
        if torch.__version__ < self.oldest_torch:
            return f"needs torch {self.oldest_torch} or later"
        if self.needs_cuda and (device.type != "cuda" or torch.version.hip):
            return f"needs a CUDA device, and the device is {device}"
        return None if device.type == "cpu" else self.why_not_on_accelerator(device)

    def attention(self, answer: Answer, problem: Problem) -> Attention:
        function, features = pkgutil.resolve_name(self.function_name), feature_keywords(problem)

        def call(*tensors: torch.Tensor, **options: Any) -> torch.Tensor:
            report: dict[str, Any] = {}
            with declining(), _same_switches():
                out = without_lse(function(*tensors, **options, **features, report=report), problem, answer)
            answer.kernel = report.get("kernel")
            answer.outputs |= {name: report.get(name) for name in problem.side_outputs if name != "lse"}
            traced, real = report.get("traced_shape", ((), ()))
            if traced != real:
                answer.findings = [
                    Finding("traced_shape", f"out has the shape {real}, and {traced} when traced", "out")
                ]
            return out

        return call

    def backward(self, out: torch.Tensor, leaves: dict[str, torch.Tensor], grad_out: torch.Tensor) -> dict[str, Any]:
        try:
            with _same_switches():
                return super().backward(out, leaves, grad_out)
        except RuntimeError as error:
            if "NotImplementedError" not in str(error):  # The compiler wraps that error in a RuntimeError.
                raise
            raise Declined(one_line(error)) from None


@contextlib.contextmanager
def _same_switches() -> Iterator[None]:
    """Keeps deterministic mode off and gradients on. Invariants change both, which would make Dynamo recompile."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(False, warn_only=False)
    try:
        with torch.enable_grad():
            yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])
