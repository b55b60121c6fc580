"""Plants faults in windows, softcaps, ALiBi, sinks and the returned log-sum-exp."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sdpa_harness.selftest.featured import Featured
from sdpa_harness.selftest.tiled import Call, Part


class _FeatureFault(Featured):
    """Each public subclass is a planted fault."""

    family = "features"


@dataclass(eq=False)
class _BottomRight(_FeatureFault):
    bottom_right: bool = True


class WindowOneShort(_FeatureFault):
    """Counts the query's own key toward the left side of the window."""

    def outside_the_window(self, call: Call, left: int, right: int) -> Tensor:
        return super().outside_the_window(call, left - (left > 0), right)


class RightWindowIgnored(_FeatureFault):
    """Bounds the window on the left alone."""

    def outside_the_window(self, call: Call, left: int, right: int) -> Tensor:
        return super().outside_the_window(call, left, -1)


class WindowOfZeroIsOff(_FeatureFault):
    """Takes a left side of 0 for no bound."""

    def outside_the_window(self, call: Call, left: int, right: int) -> Tensor:
        return super().outside_the_window(call, left or -1, right)


class WindowFromTheOtherCorner(_BottomRight):
    """Aligns is_causal with the last key, and the window with the first."""

    def outside_the_window(self, call: Call, left: int, right: int) -> Tensor:
        return Featured().outside_the_window(call, left, right)


class WindowIgnoredInBackward(_FeatureFault):
    """Rebuilds the weights without the window."""

    def backward(self, call: Call, grad_out: Tensor) -> dict[str, Tensor]:
        call.features["window"] = (-1, -1)
        call.saved["bias"] = self.bias(call)
        return super().backward(call, grad_out)


class SoftcapBeforeTheScale(_FeatureFault):
    """Caps the products, and scales them afterwards."""

    def capped(self, call: Call, logits: Tensor, cap: float) -> Tensor:
        return super().capped(call, logits, cap * call.scale)


class SoftcapAfterTheBias(_FeatureFault):
    """Caps the sum of a score and its bias."""

    def scores(self, call: Call, block: slice) -> Tensor:
        if not (cap := call.features["cap"]):
            return super().scores(call, block)
        bias = call.saved["bias"][..., block]
        return torch.where(bias > -1e4, self.capped(call, self.logits(call, block) + bias, cap), bias)


class SoftcapOverflows(_FeatureFault):
    """Builds tanh of exp(2x), which overflows for large scores."""

    def capped(self, call: Call, logits: Tensor, cap: float) -> Tensor:
        grown = (2 * logits / cap).exp()
        return torch.where(grown.isinf(), math.nan, super().capped(call, logits, cap))


class SoftcapMissingFromBackward(_FeatureFault):
    """Leaves the slope of tanh out of dQ and dK."""

    def before_the_bias(self, call: Call, ds: Tensor, block: slice) -> Tensor:
        return ds


class SlopeOfKeyHead(_FeatureFault):
    """With GQA, indexes the slopes by the KV head."""

    def alibi(self, call: Call, slopes: Tensor) -> Tensor:
        return super().alibi(call, self.per_query_head(call, slopes[None, : call.k.shape[1]])[0])


class AlibiWithoutAbs(_FeatureFault):
    """Rewards later keys, which only a causal mask hides."""

    def alibi(self, call: Call, slopes: Tensor) -> Tensor:
        return slopes[:, None, None].to(call.work) * self.ahead(call, 0)


class AlibiFromTheOtherCorner(_BottomRight):
    """Aligns is_causal with the last key, and ALiBi with the first."""

    def alibi(self, call: Call, slopes: Tensor) -> Tensor:
        return Featured().alibi(call, slopes)


@dataclass(eq=False)
class SinkTwiceAfterAnEmptySplit(_BottomRight):
    """Starts the first split with the sink, and adds it again when that split has seen no key."""

    splits: int = 4

    def merged(self, call: Call, parts: list[Part]) -> Part:
        once = super().merged(call, parts)
        if call.features["sinks"] is None or len(parts) == 1:
            return once
        is_empty, twice = parts[0][1] == -math.inf, self.with_sinks(call, *once)
        out, peak, total = (torch.where(is_empty, *pair) for pair in zip(twice, once, strict=True))
        return out, peak, total


@dataclass(eq=False)
class SinkNotInBaseTwo(_FeatureFault):
    """Converts the scores for exp2, and not the sinks."""

    exp2: bool = True

    def sinks(self, call: Call) -> Tensor:
        return super().sinks(call) / self.base


class SinkOfKeyHead(_FeatureFault):
    """With GQA, indexes the sinks by the KV head."""

    def sinks(self, call: Call) -> Tensor:
        return self.per_query_head(call, super().sinks(call)[None, : call.k.shape[1]])


class SinkCapped(_FeatureFault):
    """Passes the sinks through the softcap."""

    def sinks(self, call: Call) -> Tensor:
        sinks, cap = super().sinks(call), call.features["cap"]
        return self.capped(call, sinks, cap) if cap else sinks


class SinkGradientOfOneItem(_FeatureFault):
    """Stores each batch item's share of the sinks' gradient, where it should add it."""

    def sink_gradient(self, call: Call, grad_out: Tensor) -> Tensor:
        return super().sink_gradient(call, grad_out)[-1:]


class LseInBaseTwo(_FeatureFault):
    """Returns the logarithm to base 2."""

    def lse(self, call: Call) -> Tensor:
        return super().lse(call) / math.log(2)


class LseWithoutSinks(_FeatureFault):
    """Returns the log-sum-exp of the keys alone."""

    def lse(self, call: Call) -> Tensor:
        return self.scores(call, slice(None)).logsumexp(-1, keepdim=True)


class LseInHalfPrecision(_FeatureFault):
    """Keeps the log-sum-exp in the inputs' dtype."""

    def lse(self, call: Call) -> Tensor:
        return super().lse(call).to(call.dtype)


class LseOfAnEmptyRowIsZero(_FeatureFault):
    """Gives a row that sees no key the weight 1 in any merge of partial results."""

    def lse(self, call: Call) -> Tensor:
        return super().lse(call).nan_to_num(nan=math.nan, neginf=0)
