"""Starts recording in a Python process once it has imported torch. `capture` puts this folder on PYTHONPATH."""

import atexit
import contextlib
import importlib
import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any


def _start_recording() -> None:
    settings = json.loads(os.environ["SDPA_HARNESS_CAPTURE"])
    sys.path += [root for root in settings.pop("roots") if root not in sys.path]
    try:
        from sdpa_harness.capturing.recorder import recording
    except ImportError as error:
        sys.exit(f"sdpa-harness: cannot record in {sys.executable} ({error}); install sdpa-harness there")
    stack = contextlib.ExitStack()
    stack.enter_context(recording(Path(settings.pop("path")), **settings))
    atexit.register(stack.close)


class _AfterTorch:
    """Not at once, since a program may set variables that torch reads on import."""

    finding = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "torch" or self.finding:
            return None
        self.finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.finding = False
        loader: Any = spec and spec.loader
        if loader:
            execute = loader.exec_module

            def execute_and_record(module: object) -> None:
                execute(module)
                _start_recording()

            loader.exec_module = execute_and_record
        return spec


def _run_the_environments_own() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    if "SDPA_HARNESS_CAPTURE" in os.environ:
        sys.meta_path.insert(0, _AfterTorch())
    _run_the_environments_own()
