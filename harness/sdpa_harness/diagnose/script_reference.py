"""The part of a reproduction that works out the right answer, in float64 on the CPU."""

from sdpa_cases import Case
from sdpa_cases.features import key_lengths
from sdpa_cases.problem import Problem
from sdpa_cases.traits import TRAITS
from sdpa_harness.oracle.conventions import Conventions


def reference_lines(case: Case, conventions: Conventions, name: str) -> list[str]:
    """Leaves the right value of the tensor `name` in `expected`."""
    problem = case.problem
    names = ["q", "k", "v", *(["mask"] if problem.mask != "none" and problem.mask_dtype != "bool" else [])]
    learning = ".requires_grad_()" if problem.grads else ""
    lines = [f"{', '.join(names).upper()} = (each.cpu().double().clone(){learning} for each in ({', '.join(names)}))"]
    lines += _rotation(problem) if problem.rotary != "none" else []
    if problem.side_outputs.get(name, "scores") != "scores":
        return [*lines, f"expected = {problem.side_outputs[name].upper()}"]
    group = problem.heads // problem.kv_heads
    k, v = (f"{name}.repeat_interleave({group}, -3)" if group > 1 else name for name in "KV")
    stage, scores = problem.scores if name == "scores" else None, f"Q @ {k}.mT * {problem.effective_scale!r}"
    if problem.softcap and stage != "raw":
        scores = f"{problem.softcap} * torch.tanh({scores} / {problem.softcap})"
    if stage in ("raw", "capped"):
        return [*lines, f"expected = {scores}"]
    lines += _masking(problem, conventions, scores)
    weights = "scores.softmax(-1)"
    if TRAITS["empty_rows"](case) or problem.mask in ("holes", "dead_rows") or conventions.causal != "top_left":
        weights = "scores.clamp(min=-1e300).softmax(-1)"
        weights += "" if conventions.empty_rows == "mean" else " * ~scores.isinf()"
    if stage:
        return [*lines, f"expected = {weights if stage == 'weights' else 'scores'}"]
    weights += f" * kept.cpu() / {1 - problem.dropout:g}" if problem.dropout else ""
    lines.append(f"expected = ({weights}) @ {v}" if " " in weights else f"expected = {weights} @ {v}")
    if name != "out":
        lines.append(f"expected = torch.autograd.grad(expected, {name[1:].upper()}, grad_out.cpu().double())[0]")
    return lines + (["torch.manual_seed(0)"] if problem.dropout else [])


def _masking(problem: Problem, conventions: Conventions, scores: str) -> list[str]:
    if problem.mask != "none" and problem.mask_type != "causal_bias":
        scores = (
            f"({scores}).masked_fill(~mask.cpu(), -torch.inf)" if problem.mask_dtype == "bool" else f"{scores} + MASK"
        )
    right = problem.mask_type == "causal_bias" and problem.mask == "lower_right"
    right |= problem.causal and conventions.causal == "bottom_right"
    length = f"torch.tensor({key_lengths(problem)}).view(-1, 1, 1, 1)"
    offset = problem.kv_len - problem.q_len if right else problem.offset or problem.past
    row = f"row + {length} - {problem.q_len}" if offset == "end" else f"row + {offset}" if offset else "row"
    hidden = {
        f"key > {row}": problem.is_causal or problem.mask_type == "causal_bias",
        f"key < {row} - {problem.left}": problem.left >= 0,
        f"key > {row} + {problem.right}": problem.right >= 0,
        f"key >= {length}": problem.lengths != "none",
        f"key >= {problem.mask_keys}": problem.mask_keys,
    }
    if not (terms := [term for term, applies in hidden.items() if applies]):
        return [f"scores = {scores}"]
    either = terms[0] if len(terms) == 1 else " | ".join(f"({term})" for term in terms)
    return [
        f"row, key = torch.arange({problem.q_len})[:, None], torch.arange({problem.kv_len})",
        f"scores = ({scores}).masked_fill({either}, -torch.inf)",
    ]


def _rotation(problem: Problem) -> list[str]:
    width = problem.rotary_dim or problem.head_dim
    halves = (
        (f"0:{width}:2", f"1:{width}:2")
        if problem.rotary == "interleaved"
        else (f":{width // 2}", f"{width // 2}:{width}")
    )
    first, second = (f"x[..., {half}]" for half in halves)
    return [
        f"for x in (Q, K[:, :, {problem.past}:]):",
        "    c, s = (table[positions[:, None, : x.shape[2]]].cpu().double() for table in (cos, sin))",
        f"    {first}, {second} = c * {first} - s * {second}, s * {first} + c * {second}",
    ]
