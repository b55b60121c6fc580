"""Finds suites, which are named lists of cases. A suite is the same on every machine.

Baselines store case ids, so the largest suites are lists of ids in `ids/`. `suites.top_up` only ever adds to them.
"""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from sdpa_cases.case import Case
from sdpa_cases.errors import CaseError, unknown
from sdpa_cases.facts import is_misaligned
from sdpa_cases.problem import Problem
from sdpa_cases.suites.decode import decode, with_features
from sdpa_cases.suites.libraries import compiled, models, onnx
from sdpa_cases.suites.own import from_capture, from_file, from_module
from sdpa_cases.suites.regressions import regressions
from sdpa_cases.suites.sweeps import huge, smoke


def id_file(suite: str) -> Path:
    return Path(__file__).with_name("ids") / f"{suite}.txt"


def _listed(suite: str) -> list[Case]:
    return list(map(Case.from_id, id_file(suite).read_text().split()))


def pr() -> list[Case]:
    """All of smoke, all pairs of axes for each kernel, real kernels' code paths, and unusual and invalid calls."""
    return _listed("pr")


def nightly() -> list[Case]:
    """All of pr and regressions, all triples of the axes that interact, and all pairs with misaligned layouts."""
    return [*pr(), *regressions(), *_listed("nightly")]


def features() -> list[Case]:
    """Windows, softcaps, ALiBi, sinks and the log-sum-exp, dense and packed, for kernels that name them."""
    return [*_listed("features"), *with_features()]


def fenced() -> list[Case]:
    """The cases of pr, decode and features whose tensors end where mapped memory ends, for a GPU's memory checker."""
    return [case for case in (*pr(), *decode(), *features()) if case.problem.fenced]


SUITES: dict[str, Callable[[], Iterable[Case]]] = {
    build.__name__: build
    for build in (smoke, pr, nightly, regressions, huge, models, onnx, compiled, decode, features, fenced)
}
COVERING = ("pr", "nightly")  # These suites hold every pair of values of the axes that `generate.factors` lists.
# The cases of these suites may be adjusted to the dtypes and head dims that a kernel supports.
FITTED = ("smoke", *COVERING, "regressions", "decode", "features", "fenced")


def suite(name: str | os.PathLike[str]) -> list[Case]:
    """Returns the cases of a built-in suite, a TOML file, a capture or `module:name`."""
    name = os.fspath(name)
    if name in SUITES:
        return in_running_order(SUITES[name]())
    if name.lower().endswith(".toml"):
        return in_running_order(from_file(name))
    if is_capture(name):
        return in_running_order(from_capture(name))
    if ":" in name:
        return in_running_order(from_module(name))
    raise CaseError(unknown("suite", name, SUITES, ", a .toml file, a capture, or module:name"))


def in_running_order(cases: Iterable[Case]) -> list[Case]:
    """Returns the distinct cases, with those of one problem side by side so that they share a reference."""
    groups: dict[tuple[bool, Problem], list[Case]] = {}
    for case in dict.fromkeys(cases):
        groups.setdefault((is_misaligned(case) or case.problem.invalid != "none", case.problem), []).append(case)
    # Misaligned tensors and invalid calls can end a CUDA context, so they come last.
    return [case for group in sorted(groups, key=lambda group: group[0]) for case in groups[group]]


def is_capture(name: str) -> bool:
    """Returns whether a suite's name is a capture: a .jsonl name or any file, but no built-in or TOML suite."""
    other = name in SUITES or name.lower().endswith(".toml")
    return not other and (name.lower().endswith(".jsonl") or os.path.isfile(name))
