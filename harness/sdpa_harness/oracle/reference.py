"""The reference: attention and its gradients in float64, a block of query rows at a time.

Tensors have five dims, (batch, kv head, head within its group, row, column), so that GQA is plain broadcasting.
`math_outputs` is an independent implementation, by which the reference itself is checked.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_cases.features import hidden_by_position, key_distances, per_head
from sdpa_cases.problem import Problem
from sdpa_cases.values import rotation_tensors, values_on
from sdpa_harness.oracle.conventions import Conventions, Precision

SCORES_PER_BLOCK = 2**20


@dataclass(frozen=True)
class Interpretation:
    """One of the answers to a problem that count as right.

    A padding row is one whose mask is finfo.min throughout, or so negative that adding it rounds the scores away.
    Kernels give such a row the "mean" of V, the "softmax" of its scores, or "zeros". With `lost_normalizer`, the
    backward takes its weights as 1, not 1/keys. That fault is modelled here so that it can be told from others.
    """

    conventions: Conventions
    padding_rows: str = "mean"
    lost_normalizer: bool = False


class Operands:
    """A problem's values in float64."""

    def __init__(self, problem: Problem, device: torch.device, given: Mapping[str, Tensor] | None = None) -> None:
        """`given` replaces the problem's own values."""
        self.problem = problem
        self.scale, self.dropout = problem.effective_scale, problem.dropout
        full = {
            name: (tensor.to(device) if name == "mask" else tensor.to(device).double()).expand(problem.full_shape(name))
            for name, tensor in (given or values_on(problem, device)).items()
        }
        if not problem.head_dim:  # Every score is 0, just as with a single feature that is 0.
            full |= {name: full[name].new_zeros(*full[name].shape[:3], 1) for name in "qk"}
        full |= {name: full["q"].new_tensor(each).view(1, -1, 1, 1) for name, each in per_head(problem).items()}
        self.rotated_sizes: dict[str, Tensor] = {}
        if problem.is_rotated:
            for name in "qk":
                full[name], size = _rotated_operand(problem, name, full[name])
                self.rotated_sizes[name] = self.grouped(size)
        full = {name: self.grouped(tensor) for name, tensor in full.items()}
        self.q, self.k, self.v = full["q"], full["k"], full["v"]
        self.grad_out, self.mask = full.get("grad_out"), full.get("mask")
        self.slopes, self.sinks = full.get("alibi_slopes"), full.get("sinks")

    def grouped(self, tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 1, (self.problem.kv_heads, -1))

    @cached_property
    def key_copies(self) -> Tensor:
        """Counts how many keys equal each key."""
        k = self.k
        signature = (k * torch.arange(2, k.shape[-1] + 2, device=k.device, dtype=k.dtype).log()).sum(-1)
        ordered = signature.sort().values
        copies = torch.searchsorted(ordered, signature, right=True) - torch.searchsorted(ordered, signature)
        return copies.unsqueeze(-2).double()

    def row_blocks(self) -> Iterator[slice]:
        problem = self.problem
        step = max(1, SCORES_PER_BLOCK // (problem.batch * problem.heads * problem.kv_len))
        return (slice(start, min(start + step, problem.q_len)) for start in range(0, problem.q_len, step))

    def blocks(self, interpretation: Interpretation, keep: Tensor | None = None) -> Iterator["Rows"]:
        return (Rows(self, rows, interpretation, keep) for rows in self.row_blocks())

    def alibi(self, rows: slice, conventions: Conventions) -> Tensor | None:
        if self.slopes is None:
            return None
        ahead = key_distances(self.problem, rows, bottom_right=conventions.causal == "bottom_right")
        return -self.slopes * torch.from_numpy(ahead).to(self.q.device).unsqueeze(1).abs()

    def hidden(self, rows: slice, conventions: Conventions) -> Tensor:
        """Returns the scores that are masked by position, False or -inf. A finite fill may leave a key some weight."""
        problem, device = self.problem, self.q.device
        by_mask = None
        if self.mask is not None:
            mask = self.mask[..., rows, :]
            by_mask = ~mask if mask.dtype == torch.bool else mask == -math.inf
        if problem.features:
            found = hidden_by_position(problem, rows, bottom_right=conventions.causal == "bottom_right")
            hidden = torch.from_numpy(found).to(device).unsqueeze(1)
            return hidden.expand(*self.q.shape[:3], -1, -1) if by_mask is None else hidden | by_mask
        if by_mask is not None:
            return by_mask
        offset = problem.kv_len - problem.q_len if conventions.causal == "bottom_right" else 0
        last_key = torch.arange(rows.start, rows.stop, device=device)[:, None] + offset
        hidden = (torch.arange(problem.kv_len, device=device) > last_key) & problem.causal
        return hidden.expand(*self.q.shape[:3], -1, -1)


class Rows:
    """The forward and backward pass of some query rows, with every intermediate that the error bounds need."""

    def __init__(self, operands: Operands, rows: slice, interpretation: Interpretation, keep: Tensor | None) -> None:
        self.operands, self.rows, self.interpretation = operands, rows, interpretation
        self.precision = Precision.of(operands.problem, interpretation.conventions)
        self._keep = None if keep is None else operands.grouped(keep)[..., rows, :].double() / (1 - operands.dropout)
        self.q = operands.q[..., rows, :]
        self.uncapped, cap = operands.scale * (self.q @ operands.k.mT), operands.problem.softcap
        self.logits = cap * (self.uncapped / cap).tanh() if cap else self.uncapped
        self.rounded_away = self.padding = torch.zeros_like(self.logits[..., :1], dtype=torch.bool)
        self.bias: Tensor | None = None
        self.alibi = operands.alibi(rows, interpretation.conventions)
        self.scores = self._masked(self.logits if self.alibi is None else self.logits + self.alibi)

        peak = self.scores.amax(-1, keepdim=True)
        self.empty = peak == -math.inf
        sinks = operands.sinks
        peak = peak.masked_fill(self.empty, 0) if sinks is None else peak.maximum(sinks)
        weights = (self.scores - peak).exp()
        total = weights.sum(-1, keepdim=True)
        self.total = total.masked_fill(self.empty, 1) if sinks is None else total + (sinks - peak).exp()
        self.lse = peak + self.total.log()
        self.sink_p = None if sinks is None else (sinks - self.lse).exp()
        self.log_p = self.scores - self.lse
        self.p = weights / self.total
        if interpretation.conventions.empty_rows == "mean" and sinks is None:
            self.p = self.p.masked_fill(self.empty & ~self.padding, 1 / operands.problem.kv_len)
        self.kept_p = self.dropped(self.p)
        self.out = self.kept_p @ operands.v

    def dropped(self, by_score: Tensor) -> Tensor:
        """Applies dropout."""
        return by_score if self._keep is None else by_score * self._keep

    def through_softcap(self, by_score: Tensor) -> Tensor:
        """Carries a gradient back through the softcap."""
        cap = self.operands.problem.softcap
        return by_score * (1 - (self.logits / cap).square()) if cap else by_score

    def _masked(self, logits: Tensor) -> Tensor:
        operands, conventions = self.operands, self.interpretation.conventions
        if operands.mask is None or operands.mask.dtype == torch.bool:
            return logits.masked_fill(operands.hidden(self.rows, conventions), -math.inf)
        self.bias = operands.mask[..., self.rows, :].double()
        if operands.problem.features:
            self.bias = self.bias.masked_fill(operands.hidden(self.rows, conventions), -math.inf)
        if operands.sinks is not None:  # The sink outweighs a large fill, so no row is a padding row.
            return logits + self.bias
        return self._biased(logits, self.bias, torch.finfo(operands.mask.dtype).min)

    def _biased(self, logits: Tensor, bias: Tensor, lowest: float) -> Tensor:
        """Adds an additive mask, and finds the padding rows. `lowest` is finfo.min of the mask's dtype."""
        top = bias.amax(-1, keepdim=True)
        resolution = -top * self.precision.accumulator
        self.rounded_away = top.isfinite() & (resolution > 4 * logits.abs().amax(-1, keepdim=True).clamp(min=4))
        self.padding = self.rounded_away | (top == lowest)
        # Softmax ignores a constant. If it stayed, it would round the scores away here too, and spoil the error bounds.
        shifted = bias - top.masked_fill(~self.padding, 0)
        if self.interpretation.padding_rows == "softmax":
            return logits + torch.where(self.rounded_away, shifted, bias)
        scores = logits.masked_fill(self.padding, 0) + shifted
        return scores.masked_fill(top == lowest, -math.inf) if self.interpretation.padding_rows == "zeros" else scores

    @cached_property
    def centered_logits(self) -> Tensor:
        return self.logits - (self.p * self.logits).sum(-1, keepdim=True)

    @cached_property
    def grad_out(self) -> Tensor:
        assert self.operands.grad_out is not None
        grad_out = self.operands.grad_out[..., self.rows, :]
        if self.interpretation.lost_normalizer:
            return torch.where(self.rounded_away, grad_out * self.total, grad_out)
        return grad_out

    @cached_property
    def dp(self) -> Tensor:
        return self.dropped(self.grad_out @ self.operands.v.mT)

    @cached_property
    def delta(self) -> Tensor:
        return (self.grad_out * self.out).sum(-1, keepdim=True)

    @cached_property
    def dp_centered(self) -> Tensor:
        return self.dp - self.delta

    @cached_property
    def ds(self) -> Tensor:
        return (self.p * self.dp_centered).masked_fill(self.empty, 0)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Applies rotary embedding, as ONNX specifies it.

    Returns the result, and the root of the sum of each element's squared terms, which is 0 where it is not rotated.
    `x` is (batch, heads, tokens, features), and the others are (batch, tokens, pairs).
    """
    pairs, cos, sin = cos.shape[-1], cos.unsqueeze(1), sin.unsqueeze(1)
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    rotated, size = x.clone(), torch.zeros_like(x)
    for ours, theirs, sign in ((first, second, -1), (second, first, 1)):
        kept, gained = x[..., ours] * cos, sign * x[..., theirs] * sin
        rotated[..., ours], size[..., ours] = kept + gained, kept.hypot(gained)
    return rotated, size


def _rotated_operand(problem: Problem, name: str, x: Tensor) -> tuple[Tensor, Tensor]:
    """Rotates Q, or the new keys of K. Past keys were rotated when they were new."""
    cos, sin, positions = (each.to(x.device) for each in rotation_tensors(problem))
    past, new = x.tensor_split([problem.axis("past") if name == "k" else 0], dim=2)
    index, interleaved = positions[:, : new.shape[2]], problem.axis("rotary") == "interleaved"
    rotated, size = rotate(new, cos.double()[index], sin.double()[index], interleaved=interleaved)
    return torch.cat([past, rotated], dim=2), torch.cat([torch.zeros_like(past), size], dim=2)


def math_outputs(problem: Problem, device: torch.device) -> dict[str, Tensor]:
    """Returns the output and gradients of torch's MATH backend in float64."""
    leaves = {}
    for name, tensor in values_on(problem, device).items():
        dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
        leaves[name] = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
    for name in problem.gradients.values():
        leaves[name].requires_grad_()
    # Older releases have no enable_gqa, and give NaN for a row with no visible key. Neither is needed here.
    q, k, v = (leaves[name].expand(problem.full_shape(name)) for name in "qkv")
    if problem.heads != problem.kv_heads:
        k, v = (tensor.repeat_interleave(problem.heads // problem.kv_heads, dim=1) for tensor in (k, v))
    mask, empty = leaves.get("mask"), torch.zeros((), dtype=torch.bool, device=device)
    if mask is not None:
        hidden, shown = (False, True) if mask.dtype == torch.bool else (-math.inf, 0.0)
        empty = (mask == hidden).all(-1, keepdim=True)
        mask = mask.masked_fill(empty, shown)
    with sdpa_kernel(SDPBackend.MATH):
        # This bypasses torch.nn.functional, where a user's module may have replaced SDPA.
        out = torch._C._nn.scaled_dot_product_attention(q, k, v, mask, is_causal=problem.causal, scale=problem.scale)
    outputs = {"out": out.masked_fill(empty, 0)}
    if problem.grads:
        wanted = [leaves[name] for name in problem.gradients.values()]
        gradients = torch.autograd.grad(outputs["out"], wanted, leaves["grad_out"])
        outputs |= zip(problem.gradients, gradients, strict=True)
    return outputs
