"""Reading and writing the harness's files, with errors that name the file and the cause."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from sdpa_harness.errors import UsageError

Header = TypeVar("Header", bound=msgspec.Struct)
Line = TypeVar("Line")

SCHEMA = 1
MEGABYTE = 2**20
MAX_JSONL_BYTES = 1024 * MEGABYTE


class Versioned(msgspec.Struct):
    schema: int
    format: str | None = None


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Report a failure to read, decode or write as a usage error at `place`."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"{place}: {error.strerror or error}") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise UsageError(f"{place}: {error}") from None


def read_text(path: Path, max_bytes: int) -> str:
    with blaming(path):
        if path.stat().st_size > max_bytes:
            raise ValueError(f"larger than the limit of {max_bytes // MEGABYTE} MB")
        return path.read_text(encoding="utf-8-sig")


def require_schema(found: int) -> None:
    if found != SCHEMA:
        raise ValueError(f"has schema {found}, and this release reads schema {SCHEMA}; upgrade sdpa-harness")


def read_jsonl(path: Path, kind: str, header_type: type[Header], line_type: type[Line]) -> tuple[Header, list[Line]]:
    lines = [
        (number, line) for number, line in enumerate(read_text(path, MAX_JSONL_BYTES).split("\n"), 1) if line.strip()
    ]
    if not lines:
        raise UsageError(f"{path}: the file is empty")
    number, first = lines[0]
    with blaming(f"{path}, line {number}"):
        versioned = msgspec.json.decode(first, type=Versioned)
        require_schema(versioned.schema)
        if versioned.format != kind:
            raise ValueError(f"expected a {kind}, found a {versioned.format or 'file of no known format'}")
        header = msgspec.json.decode(first, type=header_type)
    decoder, records = msgspec.json.Decoder(line_type), []
    for number, line in lines[1:]:
        with blaming(f"{path}, line {number}"):
            records.append(decoder.decode(line))
    return header, records


def json_line(record: object) -> bytes:
    return msgspec.json.encode(record) + b"\n"


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with blaming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.writelines(chunks)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
