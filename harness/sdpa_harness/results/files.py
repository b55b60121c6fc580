"""Reads, writes and locks the harness's files, with errors that name the file and the cause."""

import fcntl
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import msgspec

from sdpa_harness.errors import UsageError
from sdpa_harness.results.records import CheckKey, RunHeader, case_of

MEGABYTE = 2**20
MAX_JSONL_BYTES = 1024 * MEGABYTE
# A JSONL format has its newest schema, the type of its lines, and a function that lists the checks of a line.
LineFormat = tuple[int, type[Any], Callable[[Any], Iterable[CheckKey]]]


class Versioned(msgspec.Struct):
    schema: int
    format: str = "file of no known format"


@contextmanager
def as_usage_error(place: object) -> Iterator[None]:
    """Turns a failure to read, decode or write into a UsageError whose message starts with `place`."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"{place}: {error.strerror or error}") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise UsageError(f"{place}: {error}") from None
    except RecursionError:
        raise UsageError(f"{place}: its values are nested too deeply") from None


def open_text(path: Path, max_bytes: int) -> TextIO:
    if path.stat().st_size > max_bytes:
        raise ValueError(f"larger than the limit of {max_bytes // MEGABYTE} MB")
    return path.open(encoding="utf-8-sig")


def require_schema(found: int, newest: int) -> None:
    if not 1 <= found <= newest:
        raise ValueError(f"has schema {found}, and this release reads up to schema {newest}; upgrade sdpa-harness")


def read_jsonl(path: Path, formats: Mapping[str, LineFormat]) -> tuple[RunHeader, list[Any]]:
    """Returns the header and the decoded lines of a file that has one of these formats."""
    with as_usage_error(path), open_text(path, MAX_JSONL_BYTES) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if not line.isspace())
        number, first = next(lines, (0, ""))
        if not first:
            raise ValueError("the file is empty")
        with as_usage_error(f"{path}, line {number}"):
            versioned = msgspec.json.decode(first, type=Versioned)
            if versioned.format not in formats:
                raise ValueError(f"expected a {' or a '.join(formats)}, found a {versioned.format}")
            newest, line_type, keys_of = formats[versioned.format]
            require_schema(versioned.schema, newest)
            header = msgspec.json.decode(first, type=RunHeader)
        was_killed = header.format == "run" and not header.complete and header.checks is None
        decoder, records, line_of = msgspec.json.Decoder(line_type), [], dict[CheckKey, int]()
        for number, line in lines:
            if was_killed and not line.endswith("\n"):
                break
            try:
                records.append(decoder.decode(line))
                for key in keys_of(records[-1]):
                    case_of(key.case)  # This raises for a bad id.
                    if line_of.setdefault(key, number) != number and header.checks is not None:
                        raise ValueError(f"repeats a check of line {line_of[key]}: {key.backend} on {key.case}")
            except (msgspec.DecodeError, ValueError, RecursionError):
                with as_usage_error(f"{path}, line {number}"):  # A `with` around every line would take seconds.
                    raise
    if header.checks not in (None, len(line_of)):
        counts = f"the file ends after {len(line_of):,} checks, and its header counts {header.checks:,}"
        raise UsageError(f"{path}, line {number}: {counts}; it was cut off or edited")
    return header, records


def checksum(path: Path) -> int:
    """Returns a checksum of a file, or of an environment variable that is named as $NAME. It is -1 if there is none."""
    if not path.is_file():
        value = os.environb.get(os.fsencode(path)[1:]) if str(path).startswith("$") else None
        return -1 if value is None else zlib.crc32(value)
    crc = 0
    with as_usage_error(path), path.open("rb") as file:
        while chunk := file.read(16 * MEGABYTE):
            crc = zlib.crc32(chunk, crc)
    return crc


def json_line(record: object) -> bytes:
    return msgspec.json.encode(record) + b"\n"


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with as_usage_error(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.writelines(chunks)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, *, wait: bool = False) -> Iterator[None]:
    """Holds a lock on a hidden file beside the path. The lock is released even if the process is killed."""
    lock = path.with_name(f".{path.name}.lock")
    with ExitStack() as stack:
        with as_usage_error(path):
            if not path.parent.exists():
                stack.callback(remove_if_empty, path.parent)
            path.parent.mkdir(parents=True, exist_ok=True)
            while True:
                file = stack.enter_context(lock.open("a"))
                with suppress(BlockingIOError, FileNotFoundError):
                    fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                    if os.path.samestat(os.fstat(file.fileno()), lock.stat()):  # Its last holder may have removed it.
                        break
                file.close()
                if not wait:
                    raise UsageError(f"another command is writing {path}; wait for it, or choose another --out")
        stack.callback(lock.unlink, missing_ok=True)
        yield


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
