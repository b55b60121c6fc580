"""Loads the suites that baselines rest on. They are lists of ids that only ever grow, by `suites.top_up`."""

from pathlib import Path

from sdpa_cases.case import Case
from sdpa_cases.suites.regressions import regressions


def id_file(suite: str) -> Path:
    return Path(__file__).with_name("ids") / f"{suite}.txt"


def _listed(suite: str) -> list[Case]:
    return list(map(Case.from_id, id_file(suite).read_text().split()))


def pr() -> list[Case]:
    """All of smoke, all pairs of axes for each kernel, long rows, model sizes, and unusual and invalid calls."""
    return _listed("pr")


def nightly() -> list[Case]:
    """All of pr and regressions, all triples of the axes that interact, and all pairs with misaligned layouts."""
    return [*pr(), *regressions(), *_listed("nightly")]
