"""Checks a whole model, perhaps under a patch or a guard. Each SDPA call goes to the backend, and is judged alone.

The model first runs unpatched on SDPA's MATH backend, before the patch is even imported. The patched model must
compute the same there. No call is repeated for further tests, since an extra call would change the model's state.
"""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sdpa_cases import Case, CaseError
from sdpa_harness.backends.loading import resolve_callable
from sdpa_harness.capturing.describe import describe
from sdpa_harness.capturing.hooks import hidden_from_program
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.checks.calls import KernelRaised, Progress, Setup
from sdpa_harness.checks.model_calls import Router
from sdpa_harness.devices import HOST, device_fault, is_out_of_memory
from sdpa_harness.errors import HarnessError, UsageError, one_line, users_frames
from sdpa_harness.models.effect import Effect, effect_of
from sdpa_harness.models.isolation import original_torch
from sdpa_harness.models.loading import Model, built_in_model, users_model
from sdpa_harness.models.on_math import on_math
from sdpa_harness.models.reference import Reference
from sdpa_harness.models.tracing import Trace, trace
from sdpa_harness.results.records import Finding, ModelRun
from sdpa_harness.targets import Target

_NO_CALL = (
    "makes no call of scaled_dot_product_attention, so there is nothing to judge. Load a transformers model with"
    ' attn_implementation="sdpa". nn.MultiheadAttention makes none with need_weights=True, or on its fast path, which'
    " torch.backends.mha.set_fastpath_enabled(False) turns off"
)


def _load(case: Case, function: Target | None, device: torch.device) -> Model:
    return users_model(function, device) if function else built_in_model(case.problem, device)


@contextlib.contextmanager
def _unpatched(case: Case, device: torch.device, *, is_planning: bool = False) -> Iterator[None]:
    """Turns an exception of the unpatched model on MATH into an error that names its cause. No kernel is to blame."""
    try:
        yield
    except HarnessError:
        raise
    except (Exception, SystemExit) as error:
        # A check that runs out of memory is tried again with no other job running.
        if device_fault(device) or (is_out_of_memory(error) and not (is_planning and case.problem.function)):
            raise
        if case.problem.function:
            frames = "\n".join(users_frames(error))
            raise UsageError(f"the model {case.problem.function} raised {one_line(error)}\n{frames}") from None
        if isinstance(error, ImportError):
            raise _Unavailable(f"needs pip install 'sdpa-harness[models]'. {one_line(error)}") from None
        if device != HOST:  # The model has already run on the CPU, during planning.
            raise _Unavailable(f"the model does not run under MATH on {device}. {one_line(error)}") from None
        raise UsageError(f"{case.id} does not run under MATH: {one_line(error)}") from None


class _Unavailable(HarnessError):
    """A built-in model cannot run here, which makes its checks unsupported."""


def _require_calls(case: Case, model: Model, count: int) -> None:
    if not count and case.problem.function:
        raise UsageError(f"the model {case.problem.function} {_NO_CALL}\n{model.source}")
    if not count:
        raise _Unavailable("this model makes no SDPA call here")


@functools.lru_cache(maxsize=64)  # Planning asks once for each guard.
def calls_in_model(case: Case, function: Target | None, device: torch.device) -> list[Case]:
    """Returns a model's distinct calls. A built-in one runs on the host, as a device's fault would end the planning."""
    calls: list[Case | None] = []
    device = device if function else HOST

    def visit(call: Call) -> None:
        if call.q.device.type != device.type:  # Its results would count as those of this device's kernels.
            raise UsageError(f"{case.id} makes a call on {call.q.device}; move the model and its inputs to {device}")
        calls.append(case_of_call(call))

    with contextlib.suppress(_Unavailable), _unpatched(case, device, is_planning=True):
        model = _load(case, function, device)
        visit_calls(model, visit)
        _require_calls(case, model, len(calls))
    return [call for call in dict.fromkeys(calls) if call]


def case_of_call(call: Call) -> Case | None:
    with contextlib.suppress(CaseError), hidden_from_program():
        return describe(call).case
    return None


def visit_calls(model: Model, visit: Callable[[Call], None]) -> None:
    """Runs a model on MATH, and passes each of its calls to `visit`."""

    def attend(call: Call, layer: str) -> Tensor:
        visit(call)
        return on_math(call)

    trace(model, attend, set())


@functools.lru_cache(maxsize=1)  # The checks of one model run consecutively.
def _reference(case: Case, function: Target | None, device: torch.device) -> Reference:
    with _unpatched(case, device):
        reference = Reference(_load(case, function, device), device)
        _require_calls(case, reference.model, len(reference.plain.signatures))
        if not reference.is_repeatable and (change := effect_of(reference, None).finding):
            raise UsageError(
                f"{case.id} gives other results when it runs again, so no two runs can be compared: {change.message}."
                " Create its caches and generators in the function that runs it, and leave its weights alone"
            )
    return reference


def reference_of(setup: Setup) -> Reference:
    return _reference(setup.case, setup.check.model, setup.device)


@contextlib.contextmanager
def as_shipped(setup: Setup) -> Iterator[Model]:
    """Yields the check's model, with its patch if it has one."""
    model, patch = reference_of(setup).model, setup.check.patch
    if not patch:
        yield model
        return
    _reference.cache_clear()
    with model.patched(resolve_callable("patch", patch)):
        yield model


def check_model(setup: Setup, progress: Progress) -> None:
    try:
        reference = reference_of(setup)
    except _Unavailable as reason:
        progress.result.declined = str(reason)
        return
    if setup.check.patch and all(key.role == "layer" for key in reference.plain.trace):
        raise UsageError(f"{setup.case.id} returns no tensor, number or text, so a patch's effect cannot be judged")
    router, effect, found = Router(setup, progress, reference), None, Trace()
    with contextlib.ExitStack() as stack:
        try:
            if setup.check.guard:
                effect = _effect_on_math(setup, reference, stack)
                progress.findings += filter(None, [effect.finding])
                progress.details["idle"] = effect.is_idle
            found = router.run()
            stack.close()
        except (HarnessError, KernelRaised):
            raise
        except (Exception, SystemExit) as error:
            if router.fault or is_out_of_memory(error) or device_fault(setup.device):
                raise
            progress.findings.append(Finding.of_exception("patch" if setup.check.patch else "guard", error))
    with original_torch(), hidden_from_program():
        distances = reference.measure(found)
    digests = [each.digest for key, each in found.items() if key.role != "gradient"]
    if reference.is_repeatable and not progress.findings:
        progress.details["digest"] = zlib.crc32(repr(digests).encode())
    progress.details["model"] = ModelRun(
        calls=router.accepted,
        declined=len(router.refusals),
        layers=list(router.layers.values()),
        largest_scores=router.largest_scores,
        checksum=reference.model.checksum,
        effect=effect.word if effect else None,
        why_coarse=effect.why_coarse if effect else None,
        **distances,
    )
    if setup.check.backend.name != "math":
        fallen = (layer.name for layer in router.layers.values() if "math" in layer.kernels)
        progress.details["on_math"] = tuple(sorted(fallen))


def _effect_on_math(setup: Setup, reference: Reference, stack: contextlib.ExitStack) -> Effect:
    """Applies the patch until the stack closes. Its code is timed like a kernel's, so a crash or a hang is its own."""

    @contextlib.contextmanager
    def untimed() -> Iterator[None]:
        setup.timer.end_call()
        yield
        setup.timer.start_call()

    if setup.check.patch:
        resolve_callable("patch", setup.check.patch)  # An import is not timed.
    setup.timer.start_call()
    try:
        stack.enter_context(as_shipped(setup))
        return effect_of(reference, setup.guard, around_kernel=untimed)
    finally:
        setup.timer.end_call()
