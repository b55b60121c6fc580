"""Writes a capture's files: its JSON lines, and the folder of real tensors beside them.

An earlier capture at the same path is kept until the new one is complete. This module does not import torch.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from sdpa_cases import CaseError, captured
from sdpa_harness.errors import UsageError
from sdpa_harness.results.files import as_usage_error, json_line, locked, write_atomically

DEFAULT_PATH = Path("capture.jsonl")


@dataclass
class Draft:
    path: Path  # The capture is being written here.
    is_incomplete: bool = False  # Set this to keep the earlier capture, and this one beside it.


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Draft]:
    """Starts a capture. Under torchrun each rank writes a file of its own, and adds that to the capture at the end."""
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if not (rank.isdigit() and ranks.isdigit() and int(ranks) > 1):
        with replacing(path) as draft:
            yield draft
        return
    _read_earlier(path)  # This refuses a bad path before the program runs.
    part = path.resolve().with_name(f"{path.stem}.rank{int(rank)}.jsonl")
    draft = Draft(part, is_incomplete=True)
    try:
        with replacing(part) as draft:
            yield draft
    finally:
        # The ranks do not wait for each other to end, since a program may capture on only some of them.
        if part.exists() and not draft.is_incomplete:
            with locked(path.resolve(), wait=True):
                _merge_rank(part, path.resolve(), int(rank))


def _merge_rank(part: Path, path: Path, rank: int) -> None:
    header, _, lines = part.read_bytes().partition(b"\n")
    earlier, rank_line = _read_earlier(path), json_line(captured.Line(rank=rank))
    if earlier and not lines:
        part.unlink()
        return
    # A capture is this job's if other ranks have written it since this process began.
    is_from_other_ranks = b'{"rank":' in earlier and rank_line not in earlier
    is_this_jobs = is_from_other_ranks and path.stat().st_mtime >= psutil.Process().create_time()
    write_atomically(part, [earlier if is_this_jobs else header + b"\n", lines, rank_line])
    _replace(path, part, earlier)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Draft]:
    """Starts a capture. An earlier one there stays untouched until the block ends with something recorded."""
    with locked(path.resolve()):
        earlier, path = _read_earlier(path), path.resolve()
        draft = Draft(path.with_name(f"{path.stem}.partial.jsonl") if earlier else path)
        _read_earlier(draft.path)  # The draft must not overwrite another kind of file either.
        header = json_line(captured.Header(captured.SCHEMA, "capture"))
        write_atomically(draft.path, [header])
        try:
            yield draft
        finally:
            if earlier and draft.path.exists():
                if draft.path.stat().st_size == len(header):
                    draft.path.unlink()
                elif not draft.is_incomplete:
                    _replace(path, draft.path, earlier)


def _replace(path: Path, draft: Path, earlier: bytes) -> None:
    """Moves a draft and its tensors to the capture's path. `earlier` is the content that it replaces."""
    values, draft_values = captured.values_folder(path), captured.values_folder(draft)
    with as_usage_error(path):
        content = draft.read_bytes()
        for file in draft_values.glob("*.safetensors"):
            if f'"{file.stem}"'.encode() in content:
                values.mkdir(exist_ok=True)
                file.replace(values / file.name)
        draft.replace(path)
        shutil.rmtree(draft_values, ignore_errors=True)
        # Tensors that only the earlier capture used would otherwise be shared along with this one.
        for file in values.glob("*.safetensors"):
            if (name := f'"{file.stem}"'.encode()) in earlier and name not in content:
                file.unlink()


def _read_earlier(path: Path) -> bytes:
    """Returns the capture that is at this path already, if any. Raises UsageError if none may be written there."""
    if path.suffix.lower() == ".toml":
        raise UsageError(f"{path} would be read as a TOML suite; name a capture such as {DEFAULT_PATH}")
    with as_usage_error(path):
        if not path.exists() or (path.is_file() and not path.stat().st_size):
            return b""
    try:
        captured.open_capture(path)
    except CaseError as error:
        raise UsageError(f"only a capture is overwritten, and {error}") from None
    return path.read_bytes()


def append(path: Path, line: captured.Line) -> int:
    """Appends a line in one write, so that the lines of several processes do not mix. Returns its size in bytes."""
    with as_usage_error(path), path.open("ab", buffering=0) as file:
        return file.write(json_line(line))


def store_values(path: Path, content: bytes) -> str:
    """Stores a safetensors file beside the capture, and returns the hash that names it."""
    name = captured.digest(content)
    write_atomically(captured.values_folder(path) / f"{name}.safetensors", [content])
    return name
