"""Defines a serving engine's requests as a problem, and computes where their tokens lie in its packed buffers.

Packed means that the requests' tokens lie end to end, without padding each request to one length. A step is one kernel
call. `7x20.1x20.0x0` is a step of three requests, each written as queries x keys, and `+` starts the next step.
"""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from sdpa_cases import noise
from sdpa_cases.axes import PackedAxes
from sdpa_cases.errors import CaseError, TooLarge, require
from sdpa_cases.layouts import Placement
from sdpa_cases.problem import MAX_STEPS, Problem, Shape

MAX_REQUESTS = 256
MAX_PADDING = 4096
MAX_CACHE_ELEMENTS = 2**27
MAX_FAR = 33
FEATURES = ("softcap", "left", "alibi", "sinks", "lse", *(each.name for each in fields(PackedAxes)))
GARBAGE = 64.0  # Unused slots hold this. It is finite, and far above any real value.

_SPARE_KEYS = 8
_REQUEST = "(0|[1-9][0-9]{0,8})x(0|[1-9][0-9]{0,8})"


class Request(NamedTuple):
    queries: int
    keys: int  # Including the request's own new tokens.


Steps = tuple[tuple[Request, ...], ...]


@functools.lru_cache(maxsize=1024)
def parse_requests(text: str) -> Steps:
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


def format_requests(steps: Iterable[Iterable[tuple[int, int]]]) -> str:
    return "+".join(".".join(f"{queries}x{keys}" for queries, keys in step) for step in steps)


def _request_sizes(text: object) -> dict[str, int]:
    """Returns the batch, q_len and kv_len of the dense problem that holds every request."""
    if not isinstance(text, str):
        raise CaseError(f"requests are text, such as 7x20.1x20.0x0, not {text!r}")
    steps = parse_requests(text)
    queries, keys = zip(*itertools.chain(*steps), strict=True)
    return {"batch": len(steps[0]), "q_len": max(queries), "kv_len": max(keys)}


def check_request_sizes(axes: Mapping[str, object]) -> None:
    """Raises if the axes give a size that differs from the one which their requests imply."""
    if axes.get("requests"):
        for size, value in _request_sizes(axes["requests"]).items():
            require(axes.get(size, value) == value, f"these requests have the {size} {value}, not {axes.get(size)}")


def has_uniform_queries(text: str) -> bool:
    """Returns whether all requests that have queries have the same number of them, in all steps."""
    return len({each.queries for step in parse_requests(text) for each in step} - {0}) == 1


def resize_requests(text: str, batch: int, q_len: int, kv_len: int) -> str:
    """Resizes the longest requests to q_len and kv_len. The others stay within those, and distinct where possible."""
    steps = parse_requests(text)
    all_queries, all_keys = zip(*itertools.chain(*steps), strict=True)
    new_queries, new_keys = _new_lengths(all_queries, q_len), _new_lengths(all_keys, kv_len)

    def resize(request: Request) -> tuple[int, int]:
        queries, keys = new_queries[request.queries], new_keys[request.keys]
        if request.queries > request.keys:  # This is allowed without a causal mask.
            return queries, keys
        return (min(queries, keys), keys) if kv_len < max(all_keys) else (queries, max(queries, keys))

    return format_requests([resize(step[index % len(step)]) for index in range(batch)] for step in steps)


def _new_lengths(lengths: Iterable[int], longest: int) -> dict[int, int]:
    first, *others = sorted(set(lengths), reverse=True)
    return {first: longest} | {each: min(each, max(1, longest - rank)) for rank, each in enumerate(others, 1)}


@dataclass(frozen=True, kw_only=True)
class PackedProblem(PackedAxes, Problem):
    """The requests of one or more steps. The dense axes describe a padded call that holds them all."""

    is_packed = True
    why_no_layouts = "requests are laid out by the axes block, shuffled, cache and fused"
    causal_offset = None

    @property
    def requests_by_step(self) -> Steps:
        return parse_requests(self.requests)

    @property
    def steps(self) -> list["PackedProblem"]:
        return [replace(self, requests=text, seed=self.seed + at) for at, text in enumerate(self.requests.split("+"))]

    @property
    def is_replay(self) -> bool:
        return len(self.requests_by_step) > 1

    @property
    def query_lengths(self) -> list[int]:
        return [each.queries for each in self.requests_by_step[0]]

    @property
    def key_lengths(self) -> list[int]:
        return [each.keys for each in self.requests_by_step[0]]

    def __post_init__(self) -> None:
        vars(self).update(_request_sizes(self.requests))
        super().__post_init__()
        require(self.causal or not self.flattened, "flattened needs causal requests")
        need = "requests need"
        require(self.features.keys() <= set(FEATURES), f"{need} no feature but softcap, left, alibi, sinks and lse")
        require(self.mask == "none" and not self.data, f"{need} no mask or captured data")
        require(not self.repeats_or_overlaps, f"{need} no repeats or overlap")
        is_serving = self.is_replay or self.block or self.fp8_cache or self.flattened or self.unused == "nan"
        if self.grads and (is_serving or self.autograd != "plain"):
            raise CaseError(f"{need} one step, no cache, flattening or NaN, and plain autograd for grads")
        if self.far > MAX_FAR or (self.far and self.fenced):
            raise CaseError(f"{need} far of at most {MAX_FAR}, and no fence with it")
        if self.cache != "separate" and (self.far or self.fused):
            raise CaseError(f"{need} neither far nor fused with the cache {self.cache}")
        require(self.cache != "interleaved" or self.v_dim == self.head_dim, f"{need} a V of K's shape if interleaved")
        require(self.causal or self.left < 0, f"{need} causal for a window")
        if self.causal and any(each.queries > each.keys for each in itertools.chain(*self.requests_by_step)):
            raise CaseError(f"{need} no more queries than keys if causal")
        if max(self.block, self.pad_tokens, self.host_excess) > MAX_PADDING:
            raise CaseError(f"{need} block, pad_tokens and host_excess of at most {MAX_PADDING:,}")
        rows = self.batch * (self.q_len if self.flattened else 1) + self.pad_tokens
        keys = self.kv_len + self.host_excess + 2 * self.block
        if rows * keys * self.kv_heads * max(self.head_dim, self.v_dim) > MAX_CACHE_ELEMENTS:
            raise TooLarge(f"the keys of all rows, padded to the longest, may hold {MAX_CACHE_ELEMENTS:,} elements")


class Row(NamedTuple):
    """One sequence as the kernel sees it: a whole request, or one of its tokens if requests are flattened."""

    owner: int  # The index of the real request, or -1 for padding.
    queries: int
    keys: int


class Step(NamedTuple):
    """The metadata that a kernel gets for one step, and where the step's keys lie in the cache."""

    metadata: dict[str, list[int] | list[list[int]]]  # The keys are query_start, kv_lens, and block_table or key_start.
    rows: list[Row]
    slots: list[list[int]]  # The positions of each row's keys, counted through all blocks.


class Packing:
    """The sizes and layouts of buffers that are large enough for every step of a problem."""

    def __init__(self, problem: PackedProblem) -> None:
        self._problem, steps, block = problem, problem.requests_by_step, problem.block
        self.tokens = max(sum(each.queries for each in step) for step in steps) + problem.pad_tokens
        self.max_keys = problem.kv_len + problem.host_excess
        self.skipped_blocks = 0  # With `far`, this many unused blocks follow block 0.
        if block:
            self._table_width = -(-self.max_keys // block) + 1
            if problem.far:
                heads = 2 * problem.kv_heads if problem.fused else problem.kv_heads
                elements = block * heads * min(problem.head_dim, problem.v_dim)
                self.skipped_blocks = -(-(2**problem.far) // elements) - 1
            # Block 0 is never used. A spare block ends the cache, unless it is fenced (followed by unmapped memory).
            used = max(sum(-(-each.keys // block) for each in step) for step in steps)
            used += min(problem.prefix, problem.kv_len) // block
            self.cache: tuple[int, ...] = (self.skipped_blocks + used + (1 if problem.fenced else 2), block)
        else:
            used = max(sum(row.keys for row in self.rows(step)) for step in steps)
            self.cache = (used if problem.fenced else used + _SPARE_KEYS,)

    def rows(self, requests: tuple[Request, ...]) -> list[Row]:
        """Returns the sequences that a kernel sees in one step. With `flattened`, padding fills up `tokens` rows."""
        if not self._problem.flattened:
            return [Row(owner, *request) for owner, request in enumerate(requests)]
        rows = []
        for owner, request in enumerate(requests):
            rows += [Row(owner, 1, keys) for keys in range(request.keys - request.queries + 1, request.keys + 1)]
        return rows + [Row(-1, 1, 0)] * (self.tokens - len(rows))

    def settings(self) -> dict[str, object]:
        """Returns the arguments that a kernel is given once, for all steps."""
        problem = self._problem
        return {
            "max_queries": 1 if problem.flattened else problem.q_len,
            "max_keys": self.max_keys,
            "causal": problem.causal,
            "window": problem.left if problem.left >= 0 else None,
            "softcap": problem.softcap or None,
            "scale": problem.effective_scale,
        }

    def placement(self, name: str) -> Placement:
        """Returns the placement of q, k, v or out. With `fused`, rows have gaps, as in a fused projection."""
        problem = self._problem
        outer, heads = ((self.tokens,), problem.heads) if name in ("q", "out") else (self.cache, problem.kv_heads)
        shape = (*outer, heads, problem.head_dim if name in ("q", "k") else problem.v_dim)
        if name in ("k", "v") and problem.cache != "separate":
            return self._cache_placement(name, shape)
        wider = (*outer, heads + problem.kv_heads * (2 if name == "q" else 1), shape[-1])
        return Placement.dense(shape, tuple(range(len(shape))), wider if problem.fused and name != "out" else ())

    def _cache_placement(self, name: str, shape: Shape) -> Placement:
        problem, (blocks, block, heads, _) = self._problem, shape
        if problem.cache == "heads_first":
            return Placement.dense(shape, order=(0, 2, 1, 3))
        if problem.cache == "interleaved":  # K and V are the halves of (blocks, 2, block, heads, features).
            whole = Placement.dense(shape, allocated=(blocks, 2 * block, heads, problem.head_dim))
            start_of_v = block * heads * problem.head_dim
        else:
            whole = Placement.dense(shape, allocated=(blocks, block, heads, problem.head_dim + problem.v_dim))
            start_of_v = problem.head_dim
        return replace(whole, offset=start_of_v if name == "v" else 0, shared="kv")

    def step(self, step: PackedProblem, *, sharing: bool = True) -> Step:
        """Returns one step's metadata and slots. Without `sharing`, each request has its own blocks for the prefix."""
        (requests,), block = step.requests_by_step, step.block
        rows = self.rows(requests)
        starts, lengths = [0, *itertools.accumulate(row.queries for row in rows)], [row.keys for row in rows]
        if not block:
            key_starts = [0, *itertools.accumulate(lengths)]
            slots = [list(range(*ends)) for ends in itertools.pairwise(key_starts)]
            return Step({"query_start": starts, "kv_lens": lengths, "key_start": key_starts}, rows, slots)
        tables = [*self._block_tables(step, requests, sharing), [0] * self._table_width]
        slots = [[tables[row.owner][at // block] * block + at % block for at in range(row.keys)] for row in rows]
        table = [tables[row.owner] for row in rows]
        return Step({"query_start": starts, "kv_lens": lengths, "block_table": table}, rows, slots)

    def _block_tables(self, step: PackedProblem, requests: tuple[Request, ...], sharing: bool) -> list[list[int]]:
        order = np.arange(1 + self.skipped_blocks, self.cache[0])
        if step.shuffled:
            order = order[np.argsort(noise.uniform("blocks", step.seed, order.shape), kind="stable")]
        free = iter(order.tolist())
        shared = list(itertools.islice(free, min(step.prefix, step.kv_len) // step.block if sharing else 0))
        tables = []
        for request in requests:
            blocks = shared[: request.keys // step.block]
            blocks += itertools.islice(free, -(-request.keys // step.block) - len(blocks))
            tables.append(blocks + [0] * (self._table_width - len(blocks)))
        return tables
