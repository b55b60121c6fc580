"""Passes what a listener hears on to each recorder, and hides the recorders' own work from the program."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from sdpa_harness.backends.environment import float32_matmul_format
from sdpa_harness.capturing.intercept import Call
from sdpa_harness.capturing.live_check import follow_gradients, with_own_gradients
from sdpa_harness.capturing.recorder import Examination, Recorder
from sdpa_harness.capturing.sighting import Sighting
from sdpa_harness.oracle.precision import FORMATS

recorders: list[Recorder] = []  # There are several if a captured program has a `capture` block of its own.


class _Thread(threading.local):
    is_deaf = False
    heard = 0
    met_torch = False  # SDPA or flex_attention was called or traced since a registry's entry began.


thread = _Thread()


class NotTaken(Exception):
    """Raised in place of an output, where the call turns out to be another listener's or another kernel's."""


@contextlib.contextmanager
def deaf() -> Iterator[None]:
    """Keeps the kernels behind a call that has been heard from being counted again."""
    before, thread.is_deaf = thread.is_deaf, True
    try:
        yield
    finally:
        thread.is_deaf = before


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Also hides the work from the program's modes and transforms. Selective checkpointing counts operators."""
    with deaf(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        yield


@contextlib.contextmanager
def with_transforms() -> Iterator[None]:
    """Allows vmap and function modes again, within `quietly`."""
    keys = torch._C.DispatchKey
    with (
        torch._C._EnableTorchFunction(),
        torch._C._SetExcludeDispatchKeyGuard(keys.FuncTorchDynamicLayerFrontMode, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.FuncTorchDynamicLayerBackMode, False),
    ):
        yield


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta


def matmul_precision(q: Tensor) -> str | None:
    """Returns the format that the program allows for float32 products, if it is coarser than Q's dtype.

    MATH upcasts, so half inputs are affected too.
    """
    setting = float32_matmul_format(q.device) if q.is_floating_point() and q.dtype != torch.float64 else None
    return setting if setting and FORMATS[setting].unit > torch.finfo(q.dtype).eps / 2 else None


class Followers:
    """The examinations of one call. There is none if the call was only counted."""

    def __init__(self, examinations: list[Examination]) -> None:
        self.examinations = examinations

    @property
    def judge(self) -> bool:
        return any(each.judge for each in self.examinations)

    def _tell(self, method: Callable[..., None], *arguments: object) -> None:
        for each in self.examinations:
            with quietly():
                method(each, *arguments)

    def forward(self, out: Tensor, kept: Tensor | None = None) -> None:
        self._tell(Examination.forward, out, kept)

    def start_backward(self, learned: Sequence[str], grad_out: Tensor) -> None:
        self._tell(Examination.start_backward, learned, grad_out)

    def gradient(self, name: str, found: Tensor) -> None:
        self._tell(Examination.gradient, name, found)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Wraps the kernel's forward."""
        try:
            yield
        except NotTaken:
            self._tell(Examination.withdraw)
            raise
        finally:
            self._tell(Examination.report_a_device_fault)


def see(sighting: Sighting) -> Followers:
    thread.heard += 1
    with quietly():
        return Followers([examination for each in recorders if (examination := each.see(sighting))])


def count(kernel: str, why_not_recorded: str, path: str | None = None) -> None:
    thread.heard += 1
    for recorder in recorders:
        recorder.count(kernel, why_not_recorded, path)


def attend(sighting: Sighting, run: Callable[[Call], Tensor], *, fused: bool) -> Tensor:
    """Makes a call under eager autograd, and follows it through its backward."""
    followers = see(sighting)
    call = with_own_gradients(sighting.call, fused=fused) if followers.judge else sighting.call
    with followers.watching():
        out = run(call)
    followers.forward(out)
    if followers.examinations and isinstance(out, Tensor):
        follow_gradients(call, out, followers, of_inputs=followers.judge)
    return out
