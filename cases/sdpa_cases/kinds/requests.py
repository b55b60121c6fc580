"""Parses an engine's requests: `7x20.1x20.0x0` gives queries by keys for each, and `+` starts the next step."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sdpa_cases.errors import CaseError, TooLarge

MAX_STEPS = 16
MAX_REQUESTS = 256
_REQUEST = "(0|[1-9][0-9]{0,8})x(0|[1-9][0-9]{0,8})"


class Request(NamedTuple):
    queries: int
    keys: int  # This count includes the request's own new tokens.


Steps = tuple[tuple[Request, ...], ...]


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Steps:
    if text.count("+") >= MAX_STEPS or text.count(".") >= MAX_STEPS * MAX_REQUESTS:
        raise TooLarge(f"requests may have {MAX_STEPS} steps of {MAX_REQUESTS} each")
    if not all(re.fullmatch(_REQUEST, each) for each in re.split("[.+]", text)):
        raise CaseError(f"requests are queries by keys, such as 7x20.1x20.0x0+1x21.7x27.0x0, not {text[:80]!r}")
    steps = tuple(tuple(Request(*map(int, each.split("x"))) for each in step.split(".")) for step in text.split("+"))
    for step in steps:
        if len(step) != len(steps[0]) or len(step) > MAX_REQUESTS:
            raise CaseError(f"all steps need the same number of requests, up to {MAX_REQUESTS}; an idle one is 0x0")
        if not any(each.queries for each in step) or any(each.queries and not each.keys for each in step):
            raise CaseError("each step needs a query, and a request with a query needs a key")
    return steps


def written(steps: Iterable[Iterable[tuple[int, int]]]) -> str:
    return "+".join(".".join(f"{queries}x{keys}" for queries, keys in step) for step in steps)


def sizes(text: object) -> dict[str, int]:
    """Returns the batch, q_len and kv_len of the dense problem that holds every request."""
    if not isinstance(text, str):
        raise CaseError(f"requests are text, such as 7x20.1x20.0x0, not {text!r}")
    if not text:
        return {}
    queries, keys = zip(*(each for step in parse(text) for each in step), strict=True)
    return {"batch": len(parse(text)[0]), "q_len": max(queries), "kv_len": max(keys)}


def require_sizes(axes: Mapping[str, object]) -> None:
    for size, value in sizes(axes.get("requests", "")).items():
        if axes.get(size, value) != value:
            raise CaseError(f"these requests have the {size} {value}, not {axes[size]}")


def is_uniform(text: str) -> bool:
    """Returns whether all requests that have queries have the same number of them, in all steps."""
    return len({each.queries for step in parse(text) for each in step} - {0}) == 1


def resized(text: str, batch: int, q_len: int, kv_len: int) -> str:
    """Returns the requests with the longest at the new lengths. The others stay within them, distinct if they can."""
    old, every = sizes(text), [each for step in parse(text) for each in step]

    def lengths(found: Iterable[int], longest: int) -> dict[int, int]:
        first, *others = sorted(set(found), reverse=True)
        return {first: longest} | {each: min(each, max(1, longest - rank)) for rank, each in enumerate(others, 1)}

    queries_of, keys_of = (
        lengths((each.queries for each in every), q_len),
        lengths((each.keys for each in every), kv_len),
    )

    def fitted(request: Request) -> tuple[int, int]:
        queries, keys = queries_of[request.queries], keys_of[request.keys]
        if request.queries > request.keys:  # This is allowed without a causal mask.
            return queries, keys
        return (min(queries, keys), keys) if kv_len < old["kv_len"] else (queries, max(queries, keys))

    return written([fitted(step[at % len(step)]) for at in range(batch)] for step in parse(text))
