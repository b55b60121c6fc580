"""Defines `@supports`, and the backends that call a user's function or a library adapter with SDPA's signature."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import torch

from sdpa_cases.axes import DTYPES, dtype_name
from sdpa_cases.errors import as_flag, require_choice
from sdpa_cases.features import KEYWORDS
from sdpa_cases.problem import Problem
from sdpa_cases.tensors import Inputs
from sdpa_cases.values import feature_keywords
from sdpa_harness.backends import CallResult, Declined, SdpaBackend, declining
from sdpa_harness.backends.spec import COMPILE_FACTOR, Support
from sdpa_harness.devices import is_out_of_memory
from sdpa_harness.errors import one_line
from sdpa_harness.guards.built_in import Attention, Guard, options_by_name
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.results.records import Finding

Kernel = TypeVar("Kernel", bound=Callable[..., Any])
_OPTIONAL = ("dtypes", "head_dims", "masks", "gradients", "unusual_calls")  # For these, None means "not declared".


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
    """Declare which calls a kernel supports and which conventions it follows. Other calls are `unsupported`.

    Where a built-in suite holds such a call, the nearest one that the kernel supports is checked too.

    Args:
        dtypes: torch dtypes, or the names fp16, bf16, fp32 and fp64.
        head_dims: sizes that the last dim of Q, K and V may have.
        masks: any of "causal", "bool", "additive" and "causal_bias". The last is passed only if it is named.
        gqa: whether K and V may have fewer heads than Q.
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
        causal: the corner of the score matrix through which the diagonal of `is_causal` runs.
        empty_rows: what a query that sees no key gets: zeros, the mean of V, or anything.
    """
    declared: dict[str, Any] = dict(locals())  # These are the keywords. Each is a field of Support or of Conventions.
    for name, given in declared.items():
        if name in ("precision", "causal", "empty_rows") or (given is None and name in _OPTIONAL):
            continue
        if name not in ("dtypes", "head_dims", "masks"):
            declared[name] = as_flag(name, given)
        elif isinstance(given, str) or not isinstance(given, Collection):
            raise TypeError(f"{name} must be a list, such as [{given!r}]")
        else:
            declared[name] = tuple(map(dtype_name, given) if name == "dtypes" else given)
    for mask in masks or ():
        require_choice("mask kind", mask, ("causal", "bool", "additive", "causal_bias"))
    for dtype in declared["dtypes"] or ():
        require_choice("dtype", str(dtype), DTYPES)
    declared |= {"precision": dtype_name(precision), "replay": "any" if replay else "nothing"}
    conventions = {name: declared.pop(name) for name in vars(Conventions()) if name in declared}
    return declaring("_sdpa_harness_support", **declared, conventions=Conventions(**conventions))


def declaring(attribute: str, **fields: Any) -> Callable[[Kernel], Kernel]:
    """Returns a decorator that stores fields of Support in this attribute of a kernel."""

    def declare(kernel: Kernel) -> Kernel:
        setattr(kernel, attribute, fields)
        return kernel

    return declare


def declared_support(kernel: Callable[..., Any]) -> Support:
    """Returns what `@supports` and `@packed` declare, in either order, with the features that the signature names."""
    fields = attribute_of(kernel, "_sdpa_harness_support", {}) | attribute_of(kernel, "_sdpa_harness_packed", {})
    return Support(**fields, features=named_features(kernel))


def attribute_of(kernel: object, name: str, default: object = None) -> Any:
    """Returns the kernel's attribute. A partial that lacks it inherits it from the function inside."""
    if isinstance(kernel, functools.partial):
        default = attribute_of(kernel.func, name, default)
    return getattr(kernel, name, default)


def named_features(kernel: Callable[..., Any]) -> tuple[str, ...]:
    """Returns the features (such as softcap) whose keywords the kernel takes. Modules and decorators are unwrapped."""
    try:
        parameters = inspect.signature(kernel.forward if isinstance(kernel, torch.nn.Module) else kernel).parameters
    except (ValueError, TypeError):
        return ()
    named = {name for name, each in parameters.items() if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    return tuple(feature for feature, needed in KEYWORDS.items() if named.issuperset(needed))


def _accepted_keywords(function: Attention) -> set[str] | None:
    """Returns the function's parameter names, or None if it accepts any keyword or has no signature."""
    with contextlib.suppress(ValueError, TypeError):
        parameters = inspect.signature(function, follow_wrapped=False).parameters
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
            return set(parameters)
    return None


class UserBackend(SdpaBackend):
    def __init__(self, function: Attention) -> None:
        support = declared_support(function)
        support = replace(support, features=tuple(name for name in support.features if name != "fp8_cache"))
        super().__init__(function=function, support=support, keywords=_accepted_keywords(function))

    def attention(self, result: CallResult, problem: Problem) -> Attention:
        function, features = self.load_function(), feature_keywords(problem)

        def call(*tensors: Any, **options: Any) -> Any:
            options |= features
            if self.keywords is not None and (unknown := options.keys() - self.keywords):
                raise Declined(f"has no parameter {', '.join(sorted(unknown))}")
            with declining():
                out = function(*tensors, **options)
            if problem.lse:  # If the kernel returns no log-sum-exp, None is recorded and later reported.
                is_pair = isinstance(out, tuple | list) and len(out) == 2
                out, result.outputs["lse"] = out if is_pair else (out, None)
            return out

        return call

    def run(
        self, problem: Problem, inputs: Inputs, guard: Guard | None, result: CallResult, *, interleave: bool
    ) -> None:
        self.require_features(problem)
        # The declared support applies even under a guard (a wrapper), so that guarded and plain runs match up.
        if unsupported := self.support.first_unsupported(problem):
            raise Declined(f"declares no support for {unsupported}")
        try:
            super().run(problem, inputs, guard, result, interleave=interleave)
        except Exception as error:
            # Few kernels are written for unusual calls (such as 3-D or empty inputs), and raising on those is harmless.
            may_raise = problem.unusual_form and self.support.unusual_calls is None
            if not may_raise or isinstance(error, Declined) or is_out_of_memory(error):
                raise
            raise Declined(f"raised on {problem.unusual_form}. {one_line(error)}") from error

    def backward(self, out: torch.Tensor, leaves: dict[str, torch.Tensor], grad_out: torch.Tensor) -> dict[str, Any]:
        if not out.requires_grad and not self.support.gradients:
            raise Declined("its output has no gradient")
        with declining():
            return super().backward(out, leaves, grad_out)


@dataclass(eq=False)
class LibraryBackend(UserBackend):
    """A built-in backend that reaches another library, or torch's compiler, through an adapter."""

    time_factor: int = field(default=COMPILE_FACTOR, kw_only=True)

    def attention(self, result: CallResult, problem: Problem) -> Attention:
        adapter = super().attention(result, problem)
        has_report = "report" in inspect.signature(self.load_function()).parameters

        def call(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            options = options_by_name(args, kwargs)  # A user's guard may pass them by position.
            report: dict[str, Any] = {}
            if has_report:
                options["report"] = report
            with _without_recompiling():
                out = adapter(query, key, value, **options)
            result.kernel = report.get("kernel") or self.kernel_name(query.device) or result.kernel
            result.outputs |= {name: report.get(name) for name in problem.side_outputs if name != "lse"}
            traced, real = report.get("traced_shape", ((), ()))
            if traced != real:
                message = f"out has the shape {real}, and {traced} when traced"
                result.findings = [Finding("traced_shape", message, "out")]
            return out

        return call

    def backward(self, out: torch.Tensor, leaves: dict[str, torch.Tensor], grad_out: torch.Tensor) -> dict[str, Any]:
        try:
            with _without_recompiling():
                return super().backward(out, leaves, grad_out)
        except RuntimeError as error:
            if "NotImplementedError" not in str(error):  # torch.compile wraps it in a RuntimeError.
                raise
            raise Declined(one_line(error)) from None


@contextlib.contextmanager
def _without_recompiling() -> Iterator[None]:
    """Keeps deterministic mode off and gradients on. Some tests toggle both, which would make Dynamo recompile."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(False, warn_only=False)
    try:
        with torch.enable_grad():
            yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])
