"""Gives the stand-in GPU its operators in each Python process, as soon as that has imported torch."""

import functools
import importlib
import importlib.machinery
import sys


class AfterTorch:
    def find_spec(self, name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec:
            spec.loader.exec_module = functools.partial(self.execute, spec.loader.exec_module)
        return spec

    def execute(self, execute, module):
        execute(module)
        importlib.import_module("stand_in.setup")


# Other import hooks, such as that of `capture`, come first and ask this one.
sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), AfterTorch())
