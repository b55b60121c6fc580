"""Defines what a parent sends to its worker: a typed request, and the surroundings in which to answer it."""

import os
import sys
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Reply = TypeVar("Reply")


class Request(Generic[Reply]):
    """The base of all requests. Its type parameter is the type of the reply."""


@dataclass(frozen=True)
class Surroundings:
    """The import path, working directory and environment variables that a worker takes over from its parent."""

    path: list[str] = field(default_factory=lambda: list(sys.path))
    folder: str = field(default_factory=os.getcwd)
    environ: dict[str, str] = field(default_factory=lambda: dict(os.environ))

    def adopt(self, earlier: "Surroundings") -> None:
        """Applies only the variables that changed in the parent, so that those a module set for itself stay."""
        self.enter_folder()
        for name in earlier.environ.keys() - self.environ.keys():
            os.environ.pop(name, None)
        os.environ.update(dict(self.environ.items() - earlier.environ.items()))

    def enter_folder(self) -> None:
        os.chdir(self.folder)
        sys.path[:0] = [entry for entry in self.path if entry not in sys.path]
        if self.folder not in sys.path:
            sys.path.insert(0, self.folder)
