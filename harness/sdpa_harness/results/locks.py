"""Keeps two commands from writing to one place."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from sdpa_harness.errors import UsageError
from sdpa_harness.results.files import blaming


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = False) -> Iterator[None]:
    """Holds a lock on a hidden file beside the path. The lock ends with its process, however that ends."""
    lock = path.with_name(f".{path.name}.lock")
    with contextlib.ExitStack() as stack:
        with blaming(path):
            if not path.parent.exists():
                stack.callback(_remove_if_empty, path.parent)
            path.parent.mkdir(parents=True, exist_ok=True)
            while not _takes(stack.enter_context(lock.open("a")), lock, wait):
                if not wait:
                    raise UsageError(f"another command is writing {path}; wait for it, or choose another --out")
        stack.callback(lock.unlink, missing_ok=True)
        yield


def _takes(file: IO[str], lock: Path, wait: bool) -> bool:
    with contextlib.suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        if os.path.samestat(os.fstat(file.fileno()), lock.stat()):  # Its last holder may have removed it.
            return True
    file.close()
    return False


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
