"""Manages files that a worker writes and its parent reads later. They outlive a crash, and a write wakes nobody."""

import fcntl
import os
import re
import tempfile
from typing import IO

LOG_BYTES = 2000
_READ_BYTES = 2**16
_MAX_LOG_BYTES = 2**22
# This matches the end of Python's dump after a crash, which would crowd out the frames of the code under test.
_DUMP_NOISE = re.compile(
    rb'^(Extension modules: .*|  File "(.*sdpa_harness/(workers|runner|checks)/\w+\.py|<string>)", line \d+ in .*)\n?',
    re.MULTILINE,
)


def new_file() -> IO[bytes]:
    """Returns a temporary file with O_APPEND set, so that writes go to its end even after it is truncated."""
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  The caller closes it.
    fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
    return file


def whole_lines(fd: int) -> bytes:
    lines = os.pread(fd, os.fstat(fd).st_size, 0)
    return lines[: lines.rfind(b"\n") + 1]


def trim_log(fd: int) -> None:
    if (size := os.fstat(fd).st_size) > _MAX_LOG_BYTES:
        tail = os.pread(fd, _READ_BYTES, size - _READ_BYTES)
        os.ftruncate(fd, 0)
        os.write(fd, tail)


def log_tail(fd: int) -> str:
    text = os.pread(fd, _READ_BYTES, max(0, os.fstat(fd).st_size - _READ_BYTES))
    return _DUMP_NOISE.sub(b"", text)[-LOG_BYTES:].decode(errors="replace").strip()
