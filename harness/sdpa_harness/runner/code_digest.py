"""Computes checksums of the code behind a run, so that results of other code are not resumed or merged."""

import sys
import sysconfig
from collections.abc import Collection, Iterable
from pathlib import Path

import sdpa_cases
from sdpa_harness.results.files import checksum
from sdpa_harness.results.records import Code

_SOURCES = frozenset({".py", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".hip", ".metal"})
_BINARIES = frozenset({".so", ".dylib", ".cubin", ".ptx", ".hsaco"})


def code_digest(targets: Collection[str], modules: Collection[str]) -> Code:
    """Returns the checksums. `targets` are a user's `module:function` names, and `modules` all that they import."""
    ours = [Path(sdpa_cases.__file__).parent, Path(__file__).parents[1]]
    files = {Path(file) for name in modules if (file := _file_of(name))}
    files.update(file for target in targets for file in _neighbours(target.partition(":")[0]))
    return Code(
        harness=_digest(file for folder in ours for file in folder.rglob("*.py")),
        source=_digest(file for file in files if file.suffix in _SOURCES),
        binaries=_digest(file for file in files if file.suffix in _BINARIES),
    )


def _file_of(module: str) -> str | None:
    """Returns a module's file, or None for Python, torch and the harness, whose versions a run records anyway."""
    if module.partition(".")[0] in (*sys.stdlib_module_names, "torch", "sdpa_cases", "sdpa_harness"):
        return None
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")  # A lazy module answers any getattr.
    return file if isinstance(file, str) else None


def _neighbours(module: str) -> set[Path]:
    """Returns the files near a module, which its kernel may load when called. An installed package gives none."""
    file = _file_of(module)
    if file is None or Path(file).is_relative_to(sysconfig.get_path("platlib")):
        return set()
    # A package need not have an __init__.py, but it has a __path__.
    folders = getattr(sys.modules.get(module.partition(".")[0]), "__dict__", {}).get("__path__", ())
    return {*Path(file).parent.glob("*"), *(found for folder in folders for found in Path(folder).rglob("*"))}


def _digest(files: Iterable[Path]) -> int:
    """Returns a checksum that depends on neither paths nor order, which differ between the machines of one run."""
    return sum(checksum(file) for file in files if file.is_file()) % 2**32
