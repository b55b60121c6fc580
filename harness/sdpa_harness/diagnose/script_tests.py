"""The part of a reproduction that calls the kernel and asserts, for each way of failing."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from sdpa_cases import Case
from sdpa_cases.problem import Problem
from sdpa_harness.diagnose.script_inputs import call_text, torch_dtype_name
from sdpa_harness.diagnose.script_reference import reference_lines
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.results.causes import raised_error
from sdpa_harness.results.records import Finding

Limits = Mapping[tuple[str, str], float]  # by tensor and measure

_MEASURES = {
    "largest": ("(found - expected).abs().max()", "{name} is off by up to {{error:.3g}}"),
    "element": ("(found - expected).flatten()[{index}].abs()", "an element of {name} is off by {{error:.3g}}"),
    "sum": ("(found - expected).sum(-2).abs().max()", "summed over the keys, {name} is off by {{error:.3g}}"),
    "bias": (
        "((found - expected) * expected).sum().abs() / expected.square().sum()",
        "{name} is biased by {{error:.3%}}",
    ),
    "rms": ("(found - expected).square().mean().sqrt()", "the rms error of {name} is {{error:.3g}}"),
}
_FLAKY_CALLS = 500


@dataclass(frozen=True)
class Ending:
    """How a script must end to show its fault. With no exception, its process must die."""

    exception: str = "AssertionError"
    error: str | None = None  # the exception with its words, where they tell this fault from others
    signal: int | None = None


@dataclass(frozen=True)
class Test:
    """`changes` are made to the inputs first. A test with `tensor` still needs limits from the error budget."""

    lines: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    tensor: str | None = None
    ending: Ending = Ending()


def ending_of(finding: Finding) -> Ending:
    if error := raised_error(finding):
        return Ending(error.partition(":")[0], error)
    signal = re.search(r"died of signal (\d+)", finding.message)
    return Ending("", signal=int(signal[1]) if signal else None) if finding.kind in ("crash", "timeout") else Ending()


def tests_for(case: Case, finding: Finding, conventions: Conventions, timeout: float, *, flaky: bool) -> Iterator[Test]:
    problem, kind, name = case.problem, finding.kind, finding.tensor or "out"
    call = call_text(problem)
    if kind in ("exception", "crash", "timeout"):
        lines = _calling(problem, name="dq" if problem.grads else "out")
        lines = [f"for _ in range({_FLAKY_CALLS}):", *(f"    {line}" for line in lines)] if flaky else lines
        if problem.invalid != "none":
            lines = ["try:", f"    {call}", "except Exception:", "    pass  # as it should, on an invalid call"]
        alarm = ["import faulthandler", f"faulthandler.dump_traceback_later({timeout:g}, exit=True)"]
        wait = "getattr(torch, q.device.type).synchronize()  # a device reports a fault late"
        yield Test([*(alarm if kind == "timeout" else []), *lines, wait], ending=ending_of(finding))
    elif kind == "not_repeatable" or flaky:
        lines = [f"first = {call}.clone()", f"for _ in range({_FLAKY_CALLS if flaky else 20}):"]
        yield Test(
            [*lines, f'    assert {call}.allclose(first, 0, 0, equal_nan=True), "the same call gave another output"']
        )
    elif lines := _plain_test(problem, finding) or _dropout_test(problem, finding):
        yield Test(lines)
    elif kind != "wrong_kernel" and not problem.huge:
        lines = [*reference_lines(case, conventions, name), *_calling(problem, name, interleave=kind == "shared_state")]
        lines[-1] += ".cpu()"  # The reference lies there, since some devices have no float64.
        if name == "scores":
            lines.append("found, expected = (each.clamp(min=torch.finfo(dtype).min) for each in (found, expected))")
        yield Test(lines, _changes(problem, kind), name)


def assertions(test: Test, limits: Limits, *, exact: bool) -> Iterator[list[str]]:
    """One element's budget holds only for the very values that it was derived from."""
    for measure, (figure, message) in _MEASURES.items():
        if (limit := limits.get((test.tensor or "", measure))) is not None and (exact or measure != "element"):
            index = int(limits.get((test.tensor or "", "index"), 0))
            yield [
                f"error = {figure.format(index=index)}",
                f'assert error <= {limit:.3g}, f"{message.format(name=test.tensor)}; rounding explains {limit:.3g}"',
            ]


def _calling(problem: Problem, name: str, *, interleave: bool = False) -> list[str]:
    """Leaves the tensor `name` in `found`."""
    call, leaves = call_text(problem), list(problem.gradients.values())
    if name in problem.side_outputs or name == "traced_shape":
        return [f"{call[:-1]}, report=(report := {{}}))", f'found = report["{name}"]']
    listed = ", ".join(leaves)
    if problem.autograd == "func":
        lines = [f"found, backward = torch.func.vjp(lambda {listed}: {call}, {listed})"]
        gradients = "backward(grad_out)"
    else:
        lines = [f"{listed} = {', '.join(f'{leaf}.detach().requires_grad_()' for leaf in leaves)}"] if leaves else []
        saving = problem.autograd == "save_on_cpu"
        lines += ["with torch.autograd.graph.save_on_cpu(pin_memory=True):"] if saving else []
        lines.append(f"{'    ' * saving}found = {call}")
        gradients = f"torch.autograd.grad(found, [{listed}], grad_out)"
    lines += [f"{call_text(problem, '-q', 'k', '-v')}  # as a model's next layer would"] if interleave else []
    position = leaves.index(name[1:]) if name[1:] in leaves else 0
    return lines if name == "out" else [*lines, f"found = {gradients}[{position}]"]


def _plain_test(problem: Problem, finding: Finding) -> list[str]:
    call, name = call_text(problem), finding.tensor or "out"
    match finding.kind:
        case "accepted_invalid":
            refusal = '    raise AssertionError("this invalid call was answered, and should raise")'
            return ["try:", f"    {call}", "except Exception:", "    pass", "else:", refusal]
        case "traced_shape":
            return [*_calling(problem, finding.kind), 'assert found[0] == found[1], f"traced and real shapes: {found}"']
        case "type" | "shape" | "dtype" | "device":
            like = (problem.gradients | problem.side_outputs).get(name, "grad_out")
            dtype = torch_dtype_name(problem.mask_dtype if like == "mask" else problem.dtype)
            return [
                *_calling(problem, name),
                f'assert torch.is_tensor(found), f"{name} is {{found!r}}"',
                "form = (tuple(found.shape), found.dtype, found.device)",
                f'assert form == ({problem.at_rank(problem.shape(like))}, {dtype}, q.device), f"{name} has {{form}}"',
            ]
        case "input_changed" | "out_of_bounds_write":
            state = (
                f"[(each.stride(), each.untyped_storage().cpu().tolist()) for each in ({', '.join(problem.tensors)})]"
            )
            calling = _calling(problem, "dq" if problem.grads else "out")
            return [
                f"before = {state}",
                *calling,
                f"after = {state}",
                'assert after == before, "the call wrote to its inputs\' memory"',
            ]
        case "output_overwritten":
            later = call_text(problem, v="v.neg_()" if not problem.repeats("v") else "-v")
            return [
                f"out = {call}",
                "kept = out.clone()",
                later,
                'assert torch.equal(out, kept), "a later call changed this output"',
            ]
        case "nan_lost" if found := re.search(r"NaN in (\w)\[(.*?)\]", finding.message):
            tensor, position = found[1], found[2].split(", ")
            at = [str(min(int(index), size - 1)) for index, size in zip(position, problem.shape(tensor), strict=True)]
            index = ", ".join(at[-problem.rank :] if problem.rank < 5 else ["...", *at[1:]])
            return [
                f"{tensor}[{index}] = torch.nan",
                f'assert {call}.isnan().any(), "NaN in {tensor} does not reach the output"',
            ]
    return []


def _kept_lines(problem: Problem) -> list[str]:
    """A one-hot V turns the output into the weights."""
    keys, width = problem.kv_len, problem.v_dim
    return [
        "def weights(columns):",
        "    torch.manual_seed(0)",
        f"    return {call_text(problem, '0 * q', 'k', 'columns.expand_as(v).contiguous()')}",
        f"one_hot = torch.eye({keys}, {-(-keys // width) * width}).to(v).split({width}, -1)",
        f"kept = torch.cat([weights(columns) for columns in one_hot], -1)[..., :{keys}] != 0",
    ]


def _dropout_test(problem: Problem, finding: Finding) -> list[str]:
    rate, scores = problem.dropout, problem.batch * problem.heads * problem.q_len * problem.kv_len
    match finding.kind:
        case "dropout_frozen":
            call = call_text(problem)
            return [f'assert not torch.equal({call}.clone(), {call}), "two calls dropped the same weights"']
        case "dropout_rate" if problem.mask == "none" and not problem.causal:
            limit = 6 * (rate * (1 - rate) / scores) ** 0.5 + 2**-8
            test = f'assert abs(dropped - {rate}) < {limit:.3g}, f"{{dropped:.2%}} of the weights were dropped"'
            return [*_kept_lines(problem), "dropped = 1 - kept.float().mean()", test]
        case "dropout_correlated" if finding.index and problem.rank == 4:
            ours, theirs = (
                ", ".join(
                    f"{step}:" if step > 0 else f":{step or ''}" for step in (sign * each for each in finding.index)
                )
                for sign in (1, -1)
            )
            return [
                *_kept_lines(problem),
                f"pairs = torch.stack([kept[{ours}].flatten(), kept[{theirs}].flatten()]).float()",
                "correlation = torch.corrcoef(pairs)[0, 1]",
                'assert correlation.abs() < 6 / pairs.shape[1] ** 0.5, f"a correlation of {correlation:.2f}"',
            ]
    return []


def _changes(problem: Problem, kind: str) -> list[str]:
    if problem.dropout:
        return _kept_lines(problem)
    if kind == "stale_memory":
        return ["torch.use_deterministic_algorithms(True, warn_only=True)  # fills fresh memory with NaN"]
    if kind == "hidden_keys":
        middle, junk = (problem.q_len - 1) // 2, "2.0**14" if problem.dtype == "fp16" else "2.0**40"
        if problem.causal:
            return [
                f"k[..., {middle + 1} :, :] *= -16  # row {middle} sees none of these",
                f"v[..., {middle + 1} :, :] = {junk}",
            ]
        hidden = "~mask" if problem.mask_dtype == "bool" else "mask.isinf()"
        return [
            f"hidden = ({hidden}).expand({problem.score_shape})[:, :, {middle}].flatten(0, 1).all(0)",
            f"k[..., hidden, :] *= -16  # row {middle} sees none of these",
            f"v[..., hidden, :] = {junk}",
        ]
    return ["v.fill_(1)"] if kind == "weights_sum" else []
