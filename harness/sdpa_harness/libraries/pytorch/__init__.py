"""The backends for torch.compile, flex_attention, nn.MultiheadAttention, and packed (variable-length) torch calls."""

import functools
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch

from sdpa_cases.problem import Problem
from sdpa_harness.backends import CallResult, torch_kernels
from sdpa_harness.backends.packed import PACKED_CALLS, PackedBackend
from sdpa_harness.backends.spec import BASIC_SUPPORT, SLIDING_WINDOWS
from sdpa_harness.backends.user import LibraryBackend
from sdpa_harness.oracle.conventions import Conventions

_COMPILED, _PACKED, _MULTI_HEAD = (f"{__name__}.{name}_attention" for name in ("compiled", "packed", "multi_head"))
_PACKED_SUITES = ("decode", "huge", "fenced")
_FLEX_CALLS = replace(
    BASIC_SUPPORT, features=(*SLIDING_WINDOWS, "offset", "softcap", "alibi", "sinks", "lse", "block_mask")
)
_COMPILED_CALLS = replace(BASIC_SUPPORT, features=("compile_mode",))
_MULTI_HEAD_CALLS = replace(BASIC_SUPPORT, gqa=False, conventions=Conventions(unfused=True))
_READS_LENGTHS_ON_HOST = replace(PACKED_CALLS, replay="nothing")  # A CUDA graph cannot capture a read on the host.


class _KernelRecordingBackend(PackedBackend):
    """Records which of torch's kernels the function reaches."""

    def kernel(self, result: CallResult, problem: Problem) -> Callable[..., Any]:
        function = self.load_function()

        def watched(*arguments: Any) -> None:
            with torch_kernels.KernelWatch(result):
                function(*arguments)

        return watched


class _GatherBackend(PackedBackend):
    """Gathers the requests into dense tensors for one of torch's SDPA kernels."""

    def __init__(self, dense: torch_kernels.TorchBackend) -> None:
        if dense.forced_kernel == "flash":  # It supports no mask.
            function, support = f"{_PACKED}:gather_each", _READS_LENGTHS_ON_HOST
        else:
            function, support = f"{_PACKED}:gather", PACKED_CALLS
        description = f"requests, gathered for {dense.name}"
        super().__init__(f"gather-{dense.name}", description, function, replace(support, gradients=True))
        self.suites, self.why_unusable = _PACKED_SUITES, dense.why_unavailable
        self._dense, self.forced_kernel, self.sdpa_flag = dense, dense.forced_kernel, dense.sdpa_flag

    def kernel(self, result: CallResult, problem: Problem) -> Callable[..., Any]:
        return functools.partial(self.load_function(), sdpa=self._dense.attention(result, problem))


def _needs_varlen(device: torch.device) -> str | None:
    if not find_spec("torch.nn.attention.varlen"):
        return "needs torch 2.10 or later"
    return torch_kernels.BY_NAME["flash"].why_unavailable(device)


_compiled = functools.partial(LibraryBackend, suites=("compiled",), oldest_torch="2.6")
_packed = functools.partial(_KernelRecordingBackend, suites=_PACKED_SUITES)

BACKENDS = [
    _compiled(
        "flex",
        "flex_attention, compiled",
        f"{_COMPILED}:flex",
        replace(_FLEX_CALLS, features=(*_FLEX_CALLS.features, "compile_mode")),
        kernel_name=lambda device: "flex",
    ),
    _compiled(
        "flex-eager",
        "flex_attention, not compiled",
        f"{_COMPILED}:flex_eager",
        _FLEX_CALLS,
        suites=("compiled", "features"),
        kernel_name=lambda device: "flex-eager",
    ),
    _compiled("compiled", "SDPA under torch.compile", f"{_COMPILED}:compiled", _COMPILED_CALLS),
    _compiled(
        "inductor-fused",
        "hand-written attention that Inductor rewrites into SDPA",
        f"{_COMPILED}:inductor_fused",
        replace(BASIC_SUPPORT, masks=("additive",), gqa=False),
    ),
    *(_GatherBackend(dense) for dense in torch_kernels.BACKENDS if dense.forced_kernel),
    _packed("nested", "SDPA on jagged nested tensors", f"{_PACKED}:nested", _READS_LENGTHS_ON_HOST),
    _packed("varlen", "torch's varlen_attn", f"{_PACKED}:varlen", PACKED_CALLS, why_unusable=_needs_varlen),
    LibraryBackend(
        "multi-head", "nn.MultiheadAttention when it returns weights", f"{_MULTI_HEAD}:with_weights", _MULTI_HEAD_CALLS
    ),
    LibraryBackend(
        "multi-head-fast",
        "the fast path of nn.MultiheadAttention and nn.TransformerEncoderLayer",
        f"{_MULTI_HEAD}:fast_path",
        replace(_MULTI_HEAD_CALLS, gradients=False),
    ),
]
