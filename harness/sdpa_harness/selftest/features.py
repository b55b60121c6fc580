"""Adds a window, a softcap, ALiBi, sinks and a log-sum-exp to the tiled kernel, and plants deliberate bugs in them.

`peak` is a row's largest score, `total` is its softmax denominator, and `base` is log2(e) with exp2 and otherwise 1.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sdpa_harness.selftest.tiled import Call, Part, Tiled


@dataclass(eq=False)
class WithFeatures(Tiled):
    bottom_right: bool = False
    rounds_before_sinks: bool = False  # Sinks rescale the rounded output, as in a wrapper around a plain kernel.

    def __call__(
        self,
        *args: Any,
        window_size: tuple[int, int] = (-1, -1),
        softcap: float = 0.0,
        alibi_slopes: Tensor | None = None,
        sinks: Tensor | None = None,
        return_lse: bool = False,
        **options: Any,
    ) -> Any:
        call = Call(*args, **options)
        call.features = {"window": window_size, "cap": softcap, "slopes": alibi_slopes, "sinks": sinks}
        call.features["return_lse"] = return_lse
        out = self.apply(call)
        return (out, self.lse(call)[..., 0].float()) if return_lse else out

    def causal_offset(self, call: Call) -> int:
        return call.keys - call.rows if self.bottom_right else 0

    def ahead(self, call: Call, offset: int) -> Tensor:
        """Returns how far each key lies after each query's position."""
        rows, keys = (torch.arange(size, device=call.q.device) for size in (call.rows, call.keys))
        return keys - rows[:, None] - offset

    def outside_the_window(self, call: Call, left: int, right: int) -> Tensor:
        ahead = self.ahead(call, self.causal_offset(call))
        return ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))

    def alibi(self, call: Call, slopes: Tensor) -> Tensor:
        return -slopes[:, None, None].to(call.acc_dtype) * self.ahead(call, self.causal_offset(call)).abs()

    def bias(self, call: Call) -> Tensor:
        bias = super().bias(call)
        bias = call.q.new_zeros(call.score_shape, dtype=call.acc_dtype) if bias is None else bias
        if (slopes := call.features["slopes"]) is not None:
            bias = bias + self.alibi(call, slopes)
        return bias.masked_fill(self.outside_the_window(call, *call.features["window"]), -math.inf)

    def logits(self, call: Call, block: slice) -> Tensor:
        products = self.product(call, call.saved["scoring_q"], call.saved["scoring_k"][:, :, block].mT)
        return products * (1 / self.base if self.prescale else call.scale)

    def capped(self, call: Call, logits: Tensor, cap: float) -> Tensor:
        return cap * (logits / cap).tanh()

    def scores(self, call: Call, block: slice) -> Tensor:
        if not (cap := call.features["cap"]):
            return super().scores(call, block)
        return self.base * (self.capped(call, self.logits(call, block), cap) + call.saved["bias"][..., block])

    def sinks(self, call: Call) -> Tensor:
        """Returns each head's sink as one more score."""
        scores: Tensor = self.base * call.features["sinks"].to(call.acc_dtype)[:, None, None]
        return scores

    def merged(self, call: Call, parts: list[Part]) -> Part:
        out, peak, total = super().merged(call, parts)
        return (out, peak, total) if call.features["sinks"] is None else self.with_sinks(call, out, peak, total)

    def with_sinks(self, call: Call, out: Tensor, peak: Tensor, total: Tensor) -> Part:
        new_peak = peak.maximum(self.sinks(call))
        of_keys = total * self.exp(peak - new_peak)
        total = of_keys + self.exp(self.sinks(call) - new_peak)
        return (out.to(call.dtype) if self.rounds_before_sinks else out) * (of_keys / total), new_peak, total

    def lse(self, call: Call) -> Tensor:
        lse = call.saved["peak"] / self.base + call.saved["total"].log()
        sees_nothing = (call.saved["bias"] == -math.inf).all(-1, keepdim=True) & (call.features["sinks"] is None)
        return lse.masked_fill(sees_nothing, -math.inf)

    def logits_gradient(self, call: Call, ds: Tensor, block: slice) -> Tensor:
        cap = call.features["cap"]
        return self.rounded(call, ds * (1 - (self.logits(call, block) / cap).tanh().square())) if cap else ds

    def sink_gradient(self, call: Call, grad_out: Tensor) -> Tensor:
        """Returns each row's contribution to the gradient of the sinks."""
        weights = self.exp(self.sinks(call) - call.saved["peak"]) / call.saved["total"]
        return -weights * self.delta(call, grad_out.to(call.acc_dtype))

    def backward(self, call: Call, grad_out: Tensor) -> dict[str, Tensor]:
        gradients = super().backward(call, grad_out)
        if call.features["sinks"] is not None:
            gradients["sinks"] = self.sink_gradient(call, grad_out).sum((0, 2, 3)).float()
        return gradients


# Each public class from here on is a planted fault.


@dataclass(eq=False)
class _BottomRight(WithFeatures):
    bottom_right: bool = True


class WindowOneShort(WithFeatures):
    """Counts the query's own key toward the left side of the window."""

    def outside_the_window(self, call: Call, left: int, right: int) -> Tensor:
        return super().outside_the_window(call, left - 1 if left > 0 else left, right)


class RightWindowIgnored(WithFeatures):
    """Bounds the window on the left alone."""

    def outside_the_window(self, call: Call, left: int, right: int) -> Tensor:
        return super().outside_the_window(call, left, -1)


class WindowOfZeroIsOff(WithFeatures):
    """Takes a left side of 0 for no bound."""

    def outside_the_window(self, call: Call, left: int, right: int) -> Tensor:
        return super().outside_the_window(call, left or -1, right)


class WindowFromTheOtherCorner(_BottomRight):
    """Aligns is_causal with the last key, and the window with the first."""

    def outside_the_window(self, call: Call, left: int, right: int) -> Tensor:
        return WithFeatures().outside_the_window(call, left, right)


class WindowIgnoredInBackward(WithFeatures):
    """Rebuilds the weights without the window."""

    def backward(self, call: Call, grad_out: Tensor) -> dict[str, Tensor]:
        call.features["window"] = (-1, -1)
        call.saved["bias"] = self.bias(call)
        return super().backward(call, grad_out)


class SoftcapBeforeTheScale(WithFeatures):
    """Caps the products, and scales them afterwards."""

    def capped(self, call: Call, logits: Tensor, cap: float) -> Tensor:
        return super().capped(call, logits, cap * call.scale)


class SoftcapAfterTheBias(WithFeatures):
    """Caps the sum of a score and its bias."""

    def scores(self, call: Call, block: slice) -> Tensor:
        if not (cap := call.features["cap"]):
            return super().scores(call, block)
        bias = call.saved["bias"][..., block]
        return torch.where(bias > -1e4, self.capped(call, self.logits(call, block) + bias, cap), bias)


class SoftcapOverflows(WithFeatures):
    """Builds tanh of exp(2x), which overflows for large scores."""

    def capped(self, call: Call, logits: Tensor, cap: float) -> Tensor:
        grown = (2 * logits / cap).exp()
        return torch.where(grown.isinf(), math.nan, super().capped(call, logits, cap))


class SoftcapMissingFromBackward(WithFeatures):
    """Leaves the slope of tanh out of dQ and dK."""

    def logits_gradient(self, call: Call, ds: Tensor, block: slice) -> Tensor:
        return ds


class SlopeOfKeyHead(WithFeatures):
    """With GQA, indexes the slopes by the KV head."""

    def alibi(self, call: Call, slopes: Tensor) -> Tensor:
        return super().alibi(call, self.per_query_head(call, slopes[None, : call.k.shape[1]])[0])


class AlibiWithoutAbs(WithFeatures):
    """Rewards later keys, which only a causal mask hides."""

    def alibi(self, call: Call, slopes: Tensor) -> Tensor:
        return slopes[:, None, None].to(call.acc_dtype) * self.ahead(call, 0)


class AlibiFromTheOtherCorner(_BottomRight):
    """Aligns is_causal with the last key, and ALiBi with the first."""

    def alibi(self, call: Call, slopes: Tensor) -> Tensor:
        return WithFeatures().alibi(call, slopes)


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
class SinkNotInBaseTwo(WithFeatures):
    """Converts the scores for exp2, and not the sinks."""

    exp2: bool = True

    def sinks(self, call: Call) -> Tensor:
        return super().sinks(call) / self.base


class SinkOfKeyHead(WithFeatures):
    """With GQA, indexes the sinks by the KV head."""

    def sinks(self, call: Call) -> Tensor:
        return self.per_query_head(call, super().sinks(call)[None, : call.k.shape[1]])


class SinkCapped(WithFeatures):
    """Passes the sinks through the softcap."""

    def sinks(self, call: Call) -> Tensor:
        sinks, cap = super().sinks(call), call.features["cap"]
        return self.capped(call, sinks, cap) if cap else sinks


class SinkGradientOfOneItem(WithFeatures):
    """Stores each batch item's share of the sinks' gradient, where it should add it."""

    def sink_gradient(self, call: Call, grad_out: Tensor) -> Tensor:
        return super().sink_gradient(call, grad_out)[-1:]


class LseInBaseTwo(WithFeatures):
    """Returns the logarithm to base 2."""

    def lse(self, call: Call) -> Tensor:
        return super().lse(call) / math.log(2)


class LseWithoutSinks(WithFeatures):
    """Returns the log-sum-exp of the keys alone."""

    def lse(self, call: Call) -> Tensor:
        return self.scores(call, slice(None)).logsumexp(-1, keepdim=True)


class LseInHalfPrecision(WithFeatures):
    """Keeps the log-sum-exp in the inputs' dtype."""

    def lse(self, call: Call) -> Tensor:
        return super().lse(call).to(call.dtype)


class LseOfAnEmptyRowIsZero(WithFeatures):
    """Gives a row that sees no key the weight 1 in any merge of partial results."""

    def lse(self, call: Call) -> Tensor:
        return super().lse(call).nan_to_num(nan=math.nan, neginf=0)
