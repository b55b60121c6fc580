"""Tracks what a run's results depend on, so that `--resume` and `merge` do not mix results of different code.

They depend on the harness's source, the user's modules, and the files and environment variables that those read.
"""

import functools
import os
import re
import sys
import sysconfig
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch

import sdpa_cases
from sdpa_harness.results.files import checksum
from sdpa_harness.results.records import Code

_SOURCES = frozenset({".py", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".hip", ".metal"})
_BINARIES = frozenset({".so", ".dylib", ".cubin", ".ptx", ".hsaco"})
_MAPS = Path("/proc/self/maps")
_MAPPED_LIBRARY = re.compile(r" (/.*\.so[.0-9]*)$", re.MULTILINE)
_OUR_FOLDERS = (Path(sdpa_cases.__file__).parent, Path(__file__).parents[1])
# These paths and variables are ignored: a run records their versions, or they vary by machine and affect no kernel.
_SYSTEM_FOLDERS = re.compile(r"/(proc|sys|dev|etc|(usr/)?lib(64)?|usr/share|usr/local/nvidia)(/|$)")
_CACHES = re.compile(r"/(__pycache__|\.triton|\.nv|torchinductor_[^/]*|[^/]*\.dist-info)/")
_PER_MACHINE = re.compile(
    r"USER|HOSTNAME|PWD|CI|TE?MP|TMPDIR|(SLURM|GITHUB|XDG)_.*|.*_(VISIBLE_DEVICES|CACHE_DIR)|(LOCAL_|GROUP_|NODE_)?RANK"
    r"|((CUDA|ROCM|HF|TORCH|TRITON)_)?(HOME|PATH)|(LD_LIBRARY_|PYTHON)PATH"
)

_opened: set[str] = set()
_variables: set[str] = set()
_ignored: set[str] = set()  # These were reported already, or were written by this process, or were loaded before.


def code_checksums(named: Collection[str], imported: Collection[str]) -> Code:
    """Returns the checksums. `named` are the modules of a user's kernels and guards, which import `imported`."""
    files = {Path(file) for name in imported if (file := _file_of(name))}
    files.update(file for module in named for file in _files_near(module))
    return Code(
        harness=_checksum_of(file for folder in _OUR_FOLDERS for file in folder.rglob("*.py")),
        source=_checksum_of(file for file in files if file.suffix in _SOURCES),
        binaries=_checksum_of(file for file in files if file.suffix in _BINARIES),
    )


def _file_of(module: str) -> str | None:
    """Returns a module's file, or None for Python, torch and the harness, whose versions a run records anyway."""
    if module.partition(".")[0] in (*sys.stdlib_module_names, "torch", "sdpa_cases", "sdpa_harness"):
        return None
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")  # A lazy module answers any getattr.
    return file if isinstance(file, str) else None


def _files_near(module: str) -> set[Path]:
    """Returns the files near a module, which its kernel may load when called. An installed package gives none."""
    file = _file_of(module)
    if file is None or Path(file).is_relative_to(sysconfig.get_path("platlib")):
        return set()
    # A package need not have an __init__.py, but it has a __path__.
    folders = getattr(sys.modules.get(module.partition(".")[0]), "__dict__", {}).get("__path__", ())
    return {*Path(file).parent.glob("*"), *(found for folder in folders for found in Path(folder).rglob("*"))}


def _checksum_of(files: Iterable[Path]) -> int:
    """Returns a checksum that depends on neither paths nor order, which differ between the machines of one run."""
    return sum(checksum(file) for file in files if file.is_file()) % 2**32


@functools.cache
def start_watching() -> None:
    _ignored.update(_loaded_libraries())
    sys.addaudithook(_audit_hook)
    read_variable = os._Environ.__getitem__

    def read_and_note(environ: Any, name: Any) -> Any:
        """Notes a read of os.environ, which has no audit event. Libraries read many, so only the user's reads count."""
        caller = sys._getframe(1)
        while caller.f_back and caller.f_globals.get("__name__") in ("os", "collections.abc"):
            if caller.f_code.co_name not in ("get", "getenv", "__contains__"):  # The whole environ is copied.
                return read_variable(environ, name)
            caller = caller.f_back
        if _is_users_source(caller.f_code.co_filename) and not _PER_MACHINE.fullmatch(os.fsdecode(name)):
            _variables.add(f"${os.fsdecode(name)}")
        return read_variable(environ, name)

    os._Environ.__getitem__ = read_and_note  # type: ignore[method-assign]


@functools.cache
def _is_users_source(file: str) -> bool:
    return os.path.isfile(file) and "-packages/" not in file and _is_users_file(os.path.abspath(file))


def _audit_hook(event: str, arguments: tuple[object, ...]) -> None:
    if event in ("open", "ctypes.dlopen") and isinstance(path := arguments[0], str | bytes | os.PathLike):
        flags = arguments[2] if event == "open" else 0
        name = os.path.abspath(os.fsdecode(path))
        if not (isinstance(flags, int) and flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND)):
            _opened.add(name)
        elif name not in _opened:  # A file that this process writes before reading it is not an input.
            _ignored.add(name)


def _loaded_libraries() -> set[str]:
    """The memory map also shows the libraries that another library has loaded."""
    return set(_MAPPED_LIBRARY.findall(_MAPS.read_text(errors="replace"))) if _MAPS.exists() else set()


def newly_read() -> list[str]:
    """Returns the files and variables first read since the last call. Paths in the working directory are relative."""
    new = (_loaded_libraries() | _opened) - _ignored
    # Python opens a module's bytecode, and not its source.
    new |= {re.sub(r"__pycache__/(\w+)\..*pyc$", r"\1.py", name) for name in new} - _ignored
    variables = _variables - _ignored
    _ignored.update(new, variables)
    _opened.clear()
    # A file that was tried and is missing counts too, since it may appear.
    files = [Path(name) for name in new if _is_users_file(name) and not os.path.isdir(name)]
    names = (str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file) for file in files)
    return sorted([*names, *variables])


def _is_users_file(name: str) -> bool:
    torch_folder = Path(torch.__file__).parent
    folders = [*_OUR_FOLDERS, torch_folder, torch_folder.with_name("nvidia")]
    if "site-packages" not in name:
        folders.append(Path(sysconfig.get_path("stdlib")))
    return not (_SYSTEM_FOLDERS.match(name) or _CACHES.search(name) or any(map(Path(name).is_relative_to, folders)))
