"""Reads captures, which are files that record a program's SDPA calls, and the masks and tensors stored with them.

A case refers to a stored mask (its `pattern`) and to stored tensors (its `data`) by their hashes.
"""

from __future__ import annotations

import functools
import hashlib
import math
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from numpy.typing import NDArray

from sdpa_cases.axes import DTYPES
from sdpa_cases.errors import CaseError, errors_at, require
from sdpa_cases.problem import Problem

if TYPE_CHECKING:
    import torch

SCHEMA = 1
MAX_FILE_BYTES = 256 * 2**20
MAX_VALUES_BYTES = 4 * 2**30


class Header(msgspec.Struct):
    schema: int
    format: str = ""


class Line(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One line of a capture: a call, a note, or a count of calls."""

    module: str = ""  # The path of the nn.Module that made the call.
    case: str | None = None
    data: str | None = None  # The hash that names the safetensors file with the call's values.
    note: str | None = None  # Why something was left out.
    wrong: list[str] = []  # What was wrong with the call, as checked while the program ran.
    backend: str = ""  # The backend on which to run the wrong call again.
    kernel: str = ""  # The kernel to which that backend dispatched.
    calls: int = 0
    judged: int = 0  # This many of the calls were compared with the reference.
    failed: int = 0  # This many of the judged calls were wrong.
    backwards: int = 0  # This many of the judged calls had their backward judged too.
    unjudged: str = ""  # Why the calls were not judged.
    unwatched: str = ""  # A way to a kernel that could not be hooked, and why.
    rank: int | None = None  # Says that the calls of this rank of a distributed job are in the file.
    pattern: bytes | None = None  # A mask's bits, deflated, in base64. Only the first line that uses it has them.


class Capture(msgspec.Struct):
    lines: dict[int, Line]  # The keys are line numbers.


opened: dict[Path, Capture] = {}  # Patterns and values are looked up in these captures.


def open_capture(path: str | Path) -> Capture:
    with errors_at(path):
        require(Path(path).stat().st_size <= MAX_FILE_BYTES, f"larger than the limit of {MAX_FILE_BYTES // 2**20} MB")
        texts = Path(path).read_text(encoding="utf-8-sig").split("\n")
        numbered = [(number, text) for number, text in enumerate(texts, 1) if text.strip()]
        require(numbered, "the file is empty")
    with errors_at(f"{path} is no capture: line {numbered[0][0]}"):
        header = msgspec.json.decode(numbered[0][1], type=Header)
        require(header.format == "capture", f"found a {header.format or 'file of no known format'}")
    require(header.schema == SCHEMA, f"{path}: has schema {header.schema}, and this release reads schema {SCHEMA}")
    capture = Capture({})
    for number, text in numbered[1:]:
        with errors_at(f"{path}, line {number}"):
            capture.lines[number] = msgspec.json.decode(text, type=Line)
    opened[Path(path).resolve()] = capture
    _patterns.cache_clear()
    return capture


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def pack_pattern(visible: NDArray[np.bool_]) -> tuple[str, bytes]:
    """Returns the mask pattern's name, which ends in the number of rows that see no key, and its packed bits."""
    bits = np.packbits(visible).tobytes()
    return f"{digest(bits)}.{np.count_nonzero(~visible.any(-1))}", bits


@functools.cache
def _patterns() -> dict[str, bytes]:
    """Returns the compressed bits of each mask pattern in the open captures, by its hash."""
    lines = [line for capture in opened.values() for line in capture.lines.values() if line.case]
    return {str(line.case).partition("-pattern:")[2].partition(".")[0]: line.pattern for line in lines if line.pattern}


def visible_keys(problem: Problem) -> NDArray[np.bool_]:
    name, shape = problem.pattern.partition(".")[0], problem.shape("mask")
    require(name in _patterns(), f"no capture in use holds the pattern {name}; name the case's capture as the suite")
    size = -(-math.prod(shape) // 8)
    try:
        bits = zlib.decompressobj().decompress(_patterns()[name], size + 1)
    except zlib.error:
        bits = b""
    require(len(bits) == size and digest(bits) == name, f"the pattern {name} is damaged, or not of the shape {shape}")
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=math.prod(shape)).reshape(shape).astype(np.bool_)


def values_folder(capture: Path) -> Path:
    return capture.with_name(f"{capture.stem}.values")


def values_file(name: str) -> Path:
    files = [values_folder(path) / f"{name}.safetensors" for path in opened]
    for file in files:
        if file.is_file():
            return file
    require(files, f"the data {name} is stored with a capture; pass that file as the suite")
    raise CaseError(f"{files[-1]} is missing; copy that folder with the capture, or replay with --values generated")


def tensors(problem: Problem) -> dict[str, torch.Tensor]:
    """Returns the real tensors that `problem.data` names."""
    import safetensors.torch

    file = values_file(problem.data)
    with errors_at(file):
        require(file.stat().st_size <= MAX_VALUES_BYTES, f"it is larger than the limit of {MAX_VALUES_BYTES:,} bytes")
        if digest(content := file.read_bytes()) != problem.data:
            raise CaseError("its content does not match its name; it was cut off or changed")
        try:
            stored = safetensors.torch.load(content)
        except safetensors.SafetensorError as error:
            raise CaseError(str(error)) from None
        for name in problem.tensors:
            dtype = problem.dtype_of(name)
            wanted = (problem.shape(name), f"torch.{DTYPES.get(dtype, dtype)}")
            if name not in stored or (stored[name].shape, str(stored[name].dtype)) != wanted:
                raise CaseError(f"holds no {name} of the shape {wanted[0]} in {dtype}")
        return {name: stored[name] for name in problem.tensors}
