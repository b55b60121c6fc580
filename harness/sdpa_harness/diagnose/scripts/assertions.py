"""Chooses the calls and assertions with which a script shows a finding."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from sdpa_cases import Case
from sdpa_cases.operands.features import hidden_by_position, per_head
from sdpa_cases.operands.values import torch_dtype
from sdpa_cases.problem import Problem
from sdpa_harness.diagnose.scripts import symptoms
from sdpa_harness.diagnose.scripts.quoting import Code, indented, statements
from sdpa_harness.diagnose.scripts.reference import reference_lines
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.results.failures import without_particulars
from sdpa_harness.results.records import Finding

CALL = "attention(q, k, v, **options)"
_FLAKY_CALLS = 500
_RACE_FACTOR = 5  # A script makes this many times the calls that caught a race, so that it seldom misses.


@dataclass(frozen=True)
class Ending:
    """How a script must end to show its fault. With no exception, its process must die."""

    exception: str = "AssertionError"
    error: str | None = None  # This is the exception with its words, where they tell this fault from others.
    signal: int | None = None

    @classmethod
    def of(cls, finding: Finding) -> "Ending":
        if finding.error:
            return cls(finding.error.partition(":")[0], without_particulars(finding.error))
        return cls("", signal=finding.signal) if finding.kind in ("crash", "timeout") else cls()


@dataclass(frozen=True)
class Test:
    """A test with a `tensor` still needs an assertion, with a limit from the error budget."""

    lines: list[str] = field(default_factory=list)
    tensor: str | None = None
    ending: Ending = Ending()


def script_test(
    case: Case, finding: Finding, conventions: Conventions, timeout: float, *, flaky: bool, repeat: int = 0
) -> Test | None:
    test = _test(case, finding, conventions, timeout, max(flaky * _FLAKY_CALLS, _RACE_FACTOR * repeat), flaky)
    if test and case.problem.lse and finding.tensor != "lse":
        only_out = "attention = lambda *args, both=attention, **keywords: both(*args, **keywords)[0]"
        test = replace(test, lines=[only_out, *test.lines])
    return (
        replace(test, lines=["torch.set_grad_enabled(False)", *test.lines]) if test and finding.in_inference else test
    )


def _test(
    case: Case, finding: Finding, conventions: Conventions, timeout: float, calls: int, flaky: bool
) -> Test | None:
    """If the fault is rare, the script makes this many `calls`."""
    problem, kind, name = case.problem, finding.kind, finding.tensor or "out"
    if kind in ("exception", "crash", "timeout"):
        lines = _calling(problem, next(iter(problem.gradients), "out"))
        lines = [f"for _ in range({calls}):", *indented(lines)] if calls else lines
        lines = statements(symptoms.assert_raises, must=False) if problem.invalid != "none" else lines
        alarm = ["import faulthandler", f"faulthandler.dump_traceback_later({timeout:g}, exit=True)"]
        wait = "getattr(torch, q.device.type).synchronize()  # A device reports a fault late."
        return Test([*(alarm if kind == "timeout" else []), *lines, wait], ending=Ending.of(finding))
    if kind == "not_repeatable" and name != "out":  # Its bits may differ, so only a gross change counts.
        once = ["def once():", *indented([*_calling(problem, name), "return found.clone()"])]
        return Test([*once, *statements(symptoms.assert_stays_close, name=name, calls=calls or 20)])
    if kind == "not_repeatable" or flaky:
        return Test(statements(symptoms.assert_repeats, calls=calls or 20))
    if lines := _without_a_reference(problem, finding) or _of_dropout(problem, finding):
        return Test(lines)
    if kind == "wrong_kernel" or problem.huge:
        return None
    lines = [*_changes(problem, finding, conventions), *reference_lines(case, conventions, name), ""]
    lines += _calling(problem, name, interleave=kind == "shared_state")
    lines.append("found = found.cpu()")
    if name == "lse":
        lines.append("found, expected = (each.nan_to_num(torch.nan, -1e4, -1e4) for each in (found, expected))")
    if name == "scores":
        lines.append("found, expected = (each.clamp(min=torch.finfo(dtype).min) for each in (found, expected))")
    return Test(lines, name)


def assertions(name: str, limits: Mapping[str, float], *, exact: bool) -> Iterator[list[str]]:
    """One element's budget holds only for the very values that it was derived from."""
    for measure in ("largest", *["element"] * exact, "sum", "bias", "rms"):
        if measure in limits:
            limit, index = float(f"{limits[measure]:.3g}"), int(limits["index"])
            yield statements(symptoms.assert_close, name=name, measure=measure, index=index, limit=limit)


def watching(tensors: str, lines: list[str]) -> list[str]:
    check = f'assert snapshot({tensors}) == before, "the call wrote to memory that is not its own"'
    return [f"before = snapshot({tensors})", *lines, check]


def _calling(problem: Problem, name: str, *, interleave: bool = False) -> list[str]:
    """Leaves the tensor `name` in `found`."""
    if name == "lse":
        return [f"found = {CALL}", "found = found[1] if isinstance(found, (tuple, list)) else None"]
    if name in problem.side_outputs or name == "traced_shape":
        return ["attention(q, k, v, **options, report=(report := {}))", f'found = report["{name}"]']
    leaves = list(problem.gradients.values())
    if problem.autograd == "func":
        by_keyword = {leaf.replace("mask", "attn_mask"): Code(leaf) for leaf in leaves}
        lines, gradients = statements(symptoms.through_vjp, leaves=by_keyword), "[*backward(grad_out)[0].values()]"
    else:
        lines = [f"leaves = [each.requires_grad_() for each in [{', '.join(leaves)}]]"] if leaves else []
        lines += statements(symptoms.forward, save_on_cpu=problem.autograd == "save_on_cpu")
        gradients = "torch.autograd.grad(found, leaves, grad_out)"
    lines += ["attention(-q, k, -v, **options)  # A model's next layer would do this."] if interleave else []
    return lines if name == "out" else [*lines, f"found = {gradients}[{leaves.index(name[1:])}]"]


def _without_a_reference(problem: Problem, finding: Finding) -> list[str]:
    name = finding.tensor or "out"
    match finding.kind:
        case "accepted_invalid":
            return statements(symptoms.assert_raises, must=True)
        case "traced_shape":
            return [*_calling(problem, finding.kind), 'assert found[0] == found[1], f"traced and real shapes: {found}"']
        case "type" | "shape" | "dtype" | "device":
            like = (problem.gradients | problem.side_outputs).get(name, "grad_out")
            shape, dtype = problem.passed_shape(like), problem.dtype_of(like)
            form = statements(symptoms.assert_form, name=name, shape=shape, dtype=torch_dtype(dtype))
            return [*_calling(problem, name), *form]
        case "input_changed" | "out_of_bounds_write":
            tensors = ", ".join([*problem.tensors, *per_head(problem)])
            return watching(tensors, _calling(problem, next(iter(problem.gradients), "out")))
        case "output_overwritten":
            return statements(symptoms.assert_output_stays, other=Code("-v" if problem.repeats("v") else "v.neg_()"))
        case "nan_lost" if finding.nan_in:
            tensor, at = finding.nan_in
            index = ", ".join(map(str, at[-problem.rank :] if problem.rank < 5 else ["...", *at[1:]]))
            return [f"{tensor}[{index}] = torch.nan", *statements(symptoms.assert_nan_shows, name=tensor)]
    return []


def _of_dropout(problem: Problem, finding: Finding) -> list[str]:
    rate, kept = problem.dropout, statements(symptoms.kept_weights, keys=problem.kv_len)
    match finding.kind:
        case "dropout_frozen":
            return statements(symptoms.assert_dropout_advances)
        case "dropout_rate" if problem.mask == "none" and not problem.causal:
            limit = 6 * (rate * (1 - rate) / math.prod(problem.score_shape)) ** 0.5 + 2**-8
            return [*kept, *statements(symptoms.assert_dropout_rate, rate=rate, limit=round(limit, 4))]
        case "dropout_correlated" if finding.index and problem.rank == 4:
            ours, theirs = (
                tuple(slice(step, None) if step > 0 else slice(step or None) for step in steps)
                for steps in (finding.index, [-each for each in finding.index])
            )
            return [*kept, *statements(symptoms.assert_uncorrelated, ours=ours, theirs=theirs)]
    return []


def _changes(problem: Problem, finding: Finding, conventions: Conventions) -> list[str]:
    """Returns what an invariant did before the call that went wrong."""
    if problem.dropout:
        return statements(symptoms.kept_weights, keys=problem.kv_len)
    if finding.kind == "stale_memory":
        return ["torch.use_deterministic_algorithms(True, warn_only=True)  # This fills fresh memory with NaN."]
    if finding.kind == "hidden_keys":
        middle, is_bottom_right = (problem.q_len - 1) // 2, conventions.causal == "bottom_right"
        by_position = (
            hidden_by_position(problem, slice(middle, middle + 1), bottom_right=is_bottom_right).all(0).ravel()
        )
        seen = (~by_position).nonzero()[0].tolist() or [problem.kv_len]
        hidden = f"(torch.arange({problem.kv_len}) < {seen[0]}) | (torch.arange({problem.kv_len}) > {seen[-1]})"
        if problem.mask != "none":
            by_mask = "(~mask)" if problem.mask_dtype == "bool" else "mask.isinf()"
            by_mask += f".expand({problem.at_rank(problem.score_shape)})[..., {middle}, :]"
            hidden = f"{by_mask}.reshape(-1, {problem.kv_len}).all(0).cpu()" + f" | {hidden}" * bool(by_position.any())
        return [
            f"hidden = {hidden}",
            *statements(symptoms.hide_junk, junk=2.0 ** (14 if problem.dtype == "fp16" else 40)),
        ]
    return ["v.fill_(1)"] if finding.kind == "weights_sum" else []
