"""Writing a capture's files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from sdpa_cases import CaseError, captured
from sdpa_harness.errors import UsageError
from sdpa_harness.results.files import blaming, json_line, write_atomically

DEFAULT_PATH = Path("capture.jsonl")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Starts a capture. An earlier one there comes back if the block records nothing."""
    if path.suffix.lower() == ".toml":
        raise UsageError(f"{path} would be read as a TOML suite; name a capture such as {DEFAULT_PATH}")
    earlier, path = _earlier_capture(path), path.resolve()
    header = json_line(captured.Header(captured.SCHEMA, "capture"))
    write_atomically(path, [header])
    try:
        yield path
    finally:
        if earlier and path.exists():
            if path.stat().st_size == len(header):
                write_atomically(path, [earlier])
            else:
                _drop_unused_values(path, earlier)


def _earlier_capture(path: Path) -> bytes | None:
    with blaming(path):
        if not path.exists() or (path.is_file() and not path.stat().st_size):
            return None
    try:
        captured.open_capture(path)
    except CaseError as error:
        raise UsageError(f"only a capture is overwritten, and {error}") from None
    return path.read_bytes()


def _drop_unused_values(path: Path, earlier: bytes) -> None:
    """Or the earlier capture's tensors would be shared along with this one's."""
    present = path.read_bytes()
    for file in captured.values_folder(path).glob("*.safetensors"):
        if (name := f'"{file.stem}"'.encode()) in earlier and name not in present:
            file.unlink()


def append(path: Path, line: captured.Line) -> int:
    """In one write, so that the lines of several processes do not mix."""
    with blaming(path), path.open("ab", buffering=0) as file:
        return file.write(json_line(line))


def store_values(path: Path, content: bytes) -> str:
    name = captured.digest(content)
    write_atomically(captured.values_folder(path) / f"{name}.safetensors", [content])
    return name
