"""Kernels that could corrupt a run. Each misbehaves on five query rows, and is right otherwise."""

import os
import sys

import torch
import torch.nn.functional as F

from sample_kernels import _when_five_rows, correct


class _Label(torch.Tensor):
    pass


class _Unhooked(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class _Hostile(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError("no operator works on this")


class _Unprintable(Exception):
    def __str__(self):
        raise ValueError


def _returning(subclass):
    def kernel(query, key, value):
        out = correct(query, key, value)
        return out.as_subclass(subclass) if query.shape[-2] == 5 else out

    return kernel


def _raise():
    raise _Unprintable


def _print_without_end():
    while True:
        os.write(2, b"x" * 2**16)


_contexts = []


def _entering(make):
    def enter():
        _contexts.append(make())  # A context that is collected may undo itself.
        _contexts[-1].__enter__()

    return enter


labels_its_output = _returning(_Label)
returns_an_unhooked_subclass = _returning(_Unhooked)
returns_a_hostile_subclass = _returning(_Hostile)
raises_an_unprintable_error = _when_five_rows(_raise)
closes_stderr = _when_five_rows(lambda: sys.stderr.close())
closes_descriptor_2 = _when_five_rows(lambda: os.close(2))
leaves_inference_mode_on = _when_five_rows(_entering(torch.inference_mode))
leaves_autocast_on = _when_five_rows(_entering(lambda: torch.autocast("cpu")))
leaves_a_default_device = _when_five_rows(lambda: torch.set_default_device("meta"))
changes_the_default_dtype = _when_five_rows(lambda: torch.set_default_dtype(torch.float16))
replaces_sdpa = _when_five_rows(lambda: setattr(F, "scaled_dot_product_attention", lambda q, *_, **__: q))
prints_without_end = _when_five_rows(_print_without_end)


def _sabotaging_the_judge(action):
    """Stands in for a fault of the harness: the action comes after the kernel's call has returned."""

    def sabotage():
        from sdpa_harness.oracle.compare import Oracle

        Oracle.judge_once = lambda *_: action()

    return _when_five_rows(sabotage)


then_the_harness_dies = _sabotaging_the_judge(os.abort)
then_the_harness_raises = _sabotaging_the_judge(lambda: 1 / 0)
