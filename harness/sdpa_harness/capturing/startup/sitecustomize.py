"""Starts recording attention calls once a process has imported torch. `sdpa-harness capture` puts this on PYTHONPATH.

Every Python process of the program runs this file, so it imports nothing of ours until torch has loaded. That is why
the import hook and `mark_lost` are defined here, and the rest of the package imports them from here.
"""

import atexit
import contextlib
import importlib.util
import json
import os
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

INTACT, LOST = "intact", "lost: "  # These name an empty file in a capture's hidden folder.


class ImportHook:
    """A finder for sys.meta_path. Calls `then` after each matching import that is not nested in another such import."""

    def __init__(self, matches: Callable[[str], bool], then: Callable[[Any], None]) -> None:
        self._matches, self._then, self._is_busy = matches, then, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self._is_busy or not self._matches(name):
            return None
        spec: ModuleSpec | None = self._call_unhooked(importlib.util.find_spec, name)
        loader: Any = spec and spec.loader
        if loader:
            execute = loader.exec_module

            def exec_module(module: object) -> None:
                self._call_unhooked(execute, module)
                self._then(module)

            loader.exec_module = exec_module
        return spec

    def _call_unhooked(self, function: Callable[[Any], Any], argument: object) -> Any:
        self._is_busy = True
        try:
            return function(argument)
        finally:
            self._is_busy = False


def mark_lost(folder: str, reason: str) -> None:
    """Tells whoever ends the capture that it lacks something. Renaming a file works on a full disk too."""
    with contextlib.suppress(OSError):
        Path(folder, INTACT).rename(Path(folder, LOST + reason.replace("/", " ")[:120]))
        print(f"sdpa-harness: the capture will be incomplete, and the program goes on: {reason}", file=sys.stderr)


def _start_recording(_module: object) -> None:
    """Records with the settings that the command has passed, for the rest of the process's life."""
    if "torch" not in sys.modules or _hook not in sys.meta_path:
        return
    sys.meta_path.remove(_hook)
    roots, path, scratch, options = json.loads(os.environ["SDPA_HARNESS_CAPTURE"])
    sys.path += [root for root in roots if root not in sys.path]
    stack = contextlib.ExitStack()
    try:
        draft = pkgutil.resolve_name("sdpa_harness.capturing.files:Draft")(Path(path))
        stack.enter_context(pkgutil.resolve_name("sdpa_harness.capturing.recording:recording")(draft, **options))
    except Exception as error:
        mark_lost(scratch, f"install sdpa-harness where {Path(sys.argv[0]).name} runs ({error})")
    atexit.register(stack.close)


if __name__ == "sitecustomize":
    # Importing torch now would be too early, since a program may first set variables that torch reads on import.
    # Our own modules import torch too, and cannot be used until they have loaded.
    _hook = ImportHook(lambda name: name.partition(".")[0] in ("torch", "sdpa_harness", "sdpa_cases"), _start_recording)
    if "SDPA_HARNESS_CAPTURE" in os.environ:
        sys.meta_path.insert(0, _hook)
    # This file hides any sitecustomize that the environment has, so run the environment's too.
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    _this_module = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, _this_module)
