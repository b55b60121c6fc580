"""Files that a worker writes and its parent reads later. They outlive a crash, and a write wakes nobody."""

import fcntl
import os
import tempfile
from typing import IO

import msgspec

from sdpa_harness.results.files import json_line
from sdpa_harness.results.records import Result

_DECODER = msgspec.json.Decoder(Result)


def new_file() -> IO[bytes]:
    """Written at its end, also after it was emptied. A temporary file's mode does not see to that."""
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  the caller's to close
    fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
    return file


def put(fd: int, result: Result) -> None:
    os.write(fd, json_line(result))


def read(fd: int) -> list[Result]:
    lines = os.pread(fd, os.fstat(fd).st_size, 0)
    return _DECODER.decode_lines(lines[: lines.rfind(b"\n") + 1])
