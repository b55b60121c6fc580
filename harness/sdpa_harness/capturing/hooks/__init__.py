"""Listens for attention calls. Each module covers one way in which a program reaches a kernel."""

import contextlib
from collections.abc import Iterator

from sdpa_harness.capturing.hooks import common, compiler, flex, fused, multi_head, registries, sdpa
from sdpa_harness.capturing.recorder import Recorder


@contextlib.contextmanager
def listening(recorder: Recorder) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for listener in () if common.recorders else (compiler, sdpa, fused, multi_head, flex, registries):
            listener.install(stack)
        common.recorders.append(recorder)
        stack.callback(common.recorders.remove, recorder)
        yield
