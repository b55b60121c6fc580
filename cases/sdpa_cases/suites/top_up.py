"""Appends missing cases to the committed lists of case ids of the suites `pr`, `nightly` and `features`.

It removes nothing. Run it as `python -m sdpa_cases.suites.top_up`.
"""

from collections.abc import Iterable

from sdpa_cases.case import Case
from sdpa_cases.generate.factors import MISALIGNED_PAIRS, PAIRS, TRIPLES, CoveringArray, missing_feature_cases
from sdpa_cases.generate.model_calls import missing_model_calls
from sdpa_cases.suites import features, id_file, nightly, pr, sweeps


def _missing(listed: list[Case], wanted: Iterable[Case], *arrays: CoveringArray) -> list[Case]:
    """Returns the wanted cases that are not listed, and then enough to complete each covering array."""
    cases = dict.fromkeys(listed)
    count = len(cases)
    cases |= dict.fromkeys(wanted)
    for array in arrays:
        cases |= dict.fromkeys(array.missing_cases(cases))
    return list(cases)[count:]


def additions() -> dict[str, list[Case]]:
    to_pr = _missing(pr(), sweeps.pr_sweeps(), PAIRS)
    to_pr += missing_model_calls([*pr(), *to_pr])
    to_nightly = _missing([*nightly(), *to_pr], sweeps.nightly_sweeps(), TRIPLES, MISALIGNED_PAIRS)
    to_features = _missing(features(), sweeps.feature_sweeps())
    to_features += missing_feature_cases([*features(), *to_features])
    return {"pr": to_pr, "nightly": to_nightly, "features": to_features}


if __name__ == "__main__":
    for suite, cases in additions().items():
        with id_file(suite).open("a") as file:
            file.writelines(f"{case.id}\n" for case in cases)
        print(f"{suite}: {len(cases):,} cases added")
