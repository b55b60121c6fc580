"""The backends for JAX: the Pallas kernels for GPUs and TPUs that ship with it, and its attention in XLA or cuDNN."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata

import torch
from packaging.version import Version

from sdpa_cases.problem import Problem
from sdpa_harness.backends.spec import BASIC_SUPPORT, SLIDING_WINDOWS, Unsupported
from sdpa_harness.backends.user import LibraryBackend
from sdpa_harness.oracle.conventions import Conventions

_ADAPTER = f"{__name__}.jax_attention"
_BLOCK = 128  # The default blocks of all three Pallas kernels have this many queries and keys.
_GPU_SHORT_LENGTHS = (16, 32, 64)  # A shorter sequence is one block, and Triton needs a power of 2 from 16 up.


def _whole_blocks(problem: Problem, short: tuple[int, ...] = ()) -> Iterator[Unsupported]:
    def rounded_up(length: int) -> int:
        return min(each for each in (*short, math.ceil(max(length, 1) / _BLOCK) * _BLOCK) if each >= length)

    lengths = {"q_len": rounded_up(problem.q_len), "kv_len": rounded_up(problem.kv_len)}
    if tuple(lengths.values()) != (problem.q_len, problem.kv_len):
        yield Unsupported("lengths that end within a block", [lengths])


def _square_backward(problem: Problem) -> Iterator[Unsupported]:
    """The GPU kernel's backward needs as many blocks of queries as of keys, and its blocks hold up to 32."""
    if problem.grads and max(problem.q_len, 32) != max(problem.kv_len, 32):
        longer = max(problem.q_len, problem.kv_len)
        yield Unsupported("gradients with unequal lengths", [{"q_len": longer, "kv_len": longer}])


def _needs_jax_device(device: torch.device) -> str | None:
    if device.type == "cpu":
        return None
    from sdpa_harness.libraries.jax.jax_attention import has_gpu

    return None if device.type == "cuda" and has_gpu() else f"JAX has no support for {device} here"


def _needs_cudnn(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return f"needs a CUDA device, and the device is {device}"
    return _needs_jax_device(device)


def _needs_pallas(device: torch.device) -> str | None:
    if Version(metadata.version("jax")).release < (0, 10):
        return "needs jax 0.10 or later: pip install --upgrade jax"
    return _needs_jax_device(device)


def _needs_interpreter(device: torch.device) -> str | None:
    return _needs_pallas(device) if device.type == "cpu" else f"is interpreted on a CPU, and the device is {device}"


_PALLAS = replace(BASIC_SUPPORT, dtypes=("bf16", "fp32"), masks=("causal",), gqa=False, gradients=True)
_GPU = replace(
    _PALLAS,
    dtypes=("fp16", "bf16", "fp32"),
    head_dims=range(9, 257),  # The kernel pads a head dim to a power of 2, which must be at least 16.
    features=("lse",),
    equal_head_dims=True,
    limits=(functools.partial(_whole_blocks, short=_GPU_SHORT_LENGTHS), _square_backward),
)
_TPU = replace(_PALLAS, head_dims=(*range(1, 129), 256, 384, 512), limits=(_whole_blocks,))
_SPLASH = replace(
    _PALLAS,
    masks=("causal", "bool"),
    gqa=True,
    features=("left", "right", "softcap", "sinks", "lse"),
    conventions=Conventions(empty_rows="undefined"),
    limits=(_whole_blocks,),
)
_XLA = replace(
    BASIC_SUPPORT, gradients=True, features=(*SLIDING_WINDOWS, "prescaled"), conventions=Conventions(empty_rows="mean")
)
_CUDNN = replace(_XLA, conventions=Conventions(empty_rows="undefined"))

_jax = functools.partial(LibraryBackend, extra="jax", packages=("jax", "jaxlib"))
_pallas = functools.partial(_jax, kernel_name=lambda device: "pallas-interpreter" if device.type == "cpu" else "pallas")
_tpu = functools.partial(_pallas, why_unusable=_needs_interpreter)
_xla = functools.partial(_jax, suites=("compiled",))

BACKENDS = [
    _pallas("pallas", "JAX's Pallas attention for GPUs", f"{_ADAPTER}:pallas_gpu", _GPU, why_unusable=_needs_pallas),
    _tpu("pallas-tpu", "JAX's flash attention for TPUs", f"{_ADAPTER}:pallas_tpu", _TPU),
    _tpu("pallas-splash", "JAX's splash attention for TPUs", f"{_ADAPTER}:pallas_splash", _SPLASH),
    _xla("xla", "jax.nn.dot_product_attention", f"{_ADAPTER}:xla", _XLA, why_unusable=_needs_jax_device),
    _xla("xla-cudnn", "the same through cuDNN", f"{_ADAPTER}:xla_cudnn", _CUDNN, why_unusable=_needs_cudnn),
]
