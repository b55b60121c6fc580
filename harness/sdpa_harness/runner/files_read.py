"""Notes which files a user's kernel or guard reads or loads in a worker, so that --resume and merge see them change."""

import functools
import os
import re
import sys
import sysconfig
from pathlib import Path

import torch

import sdpa_cases

_MAPS = Path("/proc/self/maps")
_MAPPED_LIBRARY = re.compile(r" (/.*\.so[.0-9]*)$", re.MULTILINE)
# A run records the versions of what lies here, or these differ from machine to machine without changing a kernel.
_OTHERS = (
    "/proc",
    "/sys",
    "/dev",
    "/etc",
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    "/usr/share",
    "/usr/local/nvidia",
)
_CACHES = re.compile(r"/(__pycache__|\.cache|\.triton|\.nv|torchinductor_[^/]*)/")

_pending: set[str] = set()
_settled: set[str] = set()  # These were reported already, or were written by this process, or were loaded before.


@functools.cache
def start_watching() -> None:
    _settled.update(_loaded())
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[object, ...]) -> None:
    if event in ("open", "ctypes.dlopen") and isinstance(path := arguments[0], str | bytes | os.PathLike):
        flags = arguments[2] if event == "open" else 0
        is_written = isinstance(flags, int) and flags & (os.O_WRONLY | os.O_TRUNC)
        (_settled if is_written else _pending).add(os.path.abspath(os.fsdecode(path)))


def _loaded() -> set[str]:
    """The memory map also shows the libraries that another library has loaded."""
    return set(_MAPPED_LIBRARY.findall(_MAPS.read_text(errors="replace"))) if _MAPS.exists() else set()


def newly_read() -> list[str]:
    """Returns the files since the last call. Those under the working directory are relative to it."""
    new = (_loaded() | _pending) - _settled
    # Python opens a module's bytecode, and not its source.
    new |= {re.sub(r"__pycache__/(\w+)\..*pyc$", r"\1.py", name) for name in new} - _settled
    _settled.update(new)
    _pending.clear()
    files = [Path(name) for name in new if _is_the_users(name) and os.path.isfile(name)]
    return sorted(str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file) for file in files)


def _is_the_users(name: str) -> bool:
    ours = [Path(torch.__file__).parent, Path(sdpa_cases.__file__).parent, Path(__file__).parents[1]]
    folders: list[str | Path] = [*_OTHERS, *ours, ours[0].with_name("nvidia")]
    if "site-packages" not in name:
        folders.append(sysconfig.get_path("stdlib"))
    return not _CACHES.search(name) and not any(Path(name).is_relative_to(folder) for folder in folders)
