"""Lists the backends for the Pallas attention kernels that ship with JAX, for GPUs and for TPUs."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata

import torch
from packaging.version import Version

from sdpa_cases.problem import Problem
from sdpa_harness.backends.families.xla import _why_no_gpu
from sdpa_harness.backends.library import LibraryBackend
from sdpa_harness.backends.shape_limits import LimitedSupport, one_head_dim
from sdpa_harness.backends.support import Objection
from sdpa_harness.oracle.conventions import Conventions

_ADAPTER = "sdpa_harness.libraries.jax.pallas_attention"
_OLDEST_JAX = "0.10"
_BLOCK = 128  # The default blocks of all three kernels have this many queries and keys.
_GPU_SHORT_LENGTHS = (16, 32, 64)  # A shorter sequence is one block, and Triton needs a power of 2 from 16 up.


def _whole_blocks(problem: Problem, short: tuple[int, ...] = ()) -> Iterator[Objection]:
    def rounded_up(length: int) -> int:
        return next((each for each in short if each >= length), -(-max(length, 1) // _BLOCK) * _BLOCK)

    lengths = {"q_len": rounded_up(problem.q_len), "kv_len": rounded_up(problem.kv_len)}
    if tuple(lengths.values()) != (problem.q_len, problem.kv_len):
        yield Objection("lengths that end within a block", [lengths])


def _square_backward(problem: Problem) -> Iterator[Objection]:
    """The GPU kernel's backward needs as many blocks of queries as of keys, and its blocks hold up to 32."""
    if problem.grads and max(problem.q_len, 32) != max(problem.kv_len, 32):
        longer = max(problem.q_len, problem.kv_len)
        yield Objection("gradients with unequal lengths", [{"q_len": longer, "kv_len": longer}])


class _Pallas(LibraryBackend):
    def why_unavailable(self, device: torch.device) -> str | None:
        if reason := super().why_unavailable(device):
            return reason
        is_too_old = Version(metadata.version("jax")).release < Version(_OLDEST_JAX).release
        return f"needs jax {_OLDEST_JAX} or later: pip install --upgrade jax" if is_too_old else None


_PLAIN = LimitedSupport(masks=("causal",), gqa=False, gradients=True, dropout=False, unusual_calls=False)
_TPU = replace(_PLAIN, dtypes=("bf16", "fp32"))
_pallas = functools.partial(_Pallas, extra="jax", packages=("jax", "jaxlib"))
_for_a_tpu = functools.partial(
    _pallas, why_not_on_accelerator=lambda device: f"is interpreted on a CPU, and the device is {device}"
)

BACKENDS = [
    _pallas(
        "pallas",
        "JAX's Pallas attention for GPUs",
        f"{_ADAPTER}:gpu",
        replace(
            _PLAIN,
            dtypes=("fp16", "bf16", "fp32"),
            head_dims=tuple(range(9, 257)),  # It pads them to a power of 2, which must be at least 16 too.
            features=("lse",),
            limits=(one_head_dim, functools.partial(_whole_blocks, short=_GPU_SHORT_LENGTHS), _square_backward),
        ),
        why_not_on_accelerator=_why_no_gpu,
    ),
    _for_a_tpu(
        "pallas-tpu",
        "JAX's flash attention for TPUs",
        f"{_ADAPTER}:tpu_flash",
        replace(_TPU, head_dims=(*range(1, 129), 256, 384, 512), limits=(one_head_dim, _whole_blocks)),
    ),
    _for_a_tpu(
        "pallas-splash",
        "JAX's splash attention for TPUs",
        f"{_ADAPTER}:splash",
        replace(
            _TPU,
            masks=("causal", "bool"),
            gqa=True,
            features=("left", "right", "softcap", "sinks", "lse"),
            conventions=Conventions(empty_rows="undefined"),
            limits=(_whole_blocks,),
        ),
    ),
]
