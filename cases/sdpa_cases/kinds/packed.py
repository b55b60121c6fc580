"""Defines the problem of a serving engine's requests. Its dense axes describe a padded call that holds them all."""

from dataclasses import dataclass, fields, replace

from sdpa_cases.axes import PackedAxes
from sdpa_cases.errors import CaseError, TooLarge
from sdpa_cases.kinds.dense import DenseProblem
from sdpa_cases.kinds.requests import Steps, parse, sizes

MAX_PADDING = 4096
MAX_CACHE_ELEMENTS = 2**27

_FEATURES = {"softcap", "left", *(each.name for each in fields(PackedAxes))}


@dataclass(frozen=True, kw_only=True)
class PackedProblem(PackedAxes, DenseProblem):
    why_no_layouts = "requests are laid out by the axes block, shuffled and fused"
    can_be_guarded = False
    causal_offset = None

    @property
    def requests_by_step(self) -> Steps:
        return parse(self.requests)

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

    @property
    def shared_keys(self) -> int:
        return self.prefix

    def implied_sizes(self) -> dict[str, int]:
        return sizes(self.requests)

    def check_rules(self) -> None:
        super().check_rules()
        if self.shuffled and not self.block:
            raise CaseError("shuffled needs a block size")
        if self.flattened and not self.causal:
            raise CaseError("flattened needs causal requests")
        every = [each for step in self.requests_by_step for each in step]
        padding = max(self.block, self.pad_tokens, self.host_excess)
        needs = {
            "no feature but softcap and left": self.features.keys() <= _FEATURES,
            "no mask, grads or captured data": self.mask == "none" and not (self.grads or self.data),
            "no repeats or overlap": not any(self.repeats(name) or self.overlap(name) for name in "qkv"),
            "causal for a window": self.causal or self.left < 0,
            "no more queries than keys if causal": not self.causal or all(each.queries <= each.keys for each in every),
            f"block, pad_tokens and host_excess of at most {MAX_PADDING:,}": padding <= MAX_PADDING,
        }
        if unmet := next((need for need, met in needs.items() if not met), None):
            raise CaseError(f"requests need {unmet}")
        rows = self.batch * (self.q_len if self.flattened else 1) + self.pad_tokens
        keys = self.kv_len + self.host_excess + 2 * self.block
        if rows * keys * self.kv_heads * max(self.head_dim, self.v_dim) > MAX_CACHE_ELEMENTS:
            raise TooLarge(
                f"the keys of all rows, each as long as the longest, may hold {MAX_CACHE_ELEMENTS:,} elements"
            )
