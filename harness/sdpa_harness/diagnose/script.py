"""Renders the text of a reproduction script, which needs only torch and the kernel.

The text is in the Jinja templates of this folder, and in the functions of `standalone`. This module chooses the test
that shows a finding (one thing that the kernel got wrong), and computes the numbers that the templates need.
"""

import inspect
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sdpa_cases import Case, features, masks, packed, tensors
from sdpa_cases.problem import Problem
from sdpa_cases.values import torch_dtype
from sdpa_harness.checks.calls import in_inference
from sdpa_harness.checks.determinism import cancel_in_pairs, parts_of
from sdpa_harness.diagnose import standalone
from sdpa_harness.diagnose.script_runs import Limit
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.report.templates import render
from sdpa_harness.results.records import Finding

VALUES_FILE = "values.bin"
_MAX_LITERAL = 20  # A mask of up to this many elements appears in the script as a literal.

# The source of each function below is copied into the scripts that call it.
_BUFFERS = [tensors.poisoned_buffer, tensors.fenced_buffer, tensors.uninitialized_buffer]
_STANDALONE = [function for _, function in inspect.getmembers(standalone, inspect.isfunction)] + [cancel_in_pairs]
_HELPERS = {function.__name__: inspect.getsource(function) for function in _BUFFERS + _STANDALONE}

# These torch expressions make each kind of input values from normal noise, as `sdpa_cases` does.
VALUE_FORMULAS: dict[str, dict[str, str]] = {
    "normal": {},
    "large": dict.fromkeys("qk", "3 * {normal}"),
    "negative": {"q": "{shift} + {normal}", "k": "{normal} / 4 - {shift}"},
    "overflow": dict.fromkeys("qk", "256 * {normal}"),
    "negative_overflow": {"q": "256 * abs({normal})", "k": "-256 * abs({normal})"},
    "wide": {"q": "2**20 * {normal}", "k": "{normal} / 2**20", "v": "2**20 * {normal}"},
    "offset": {"v": "64 + 12 * torch.randn({v_dim}) + {normal}"},
    "constant": dict.fromkeys("qk", "0 * {normal} + 133120"),
}


@dataclass(frozen=True)
class Script:
    """Everything that decides the text of a script."""

    case: Case
    finding: Finding
    kernel: str = ""  # This code defines `attention`. Without it, whoever runs the script has to supply that name.
    seed: int = 0
    stored_sizes: dict[str, int] | None = None  # If given, inputs of these sizes are read from VALUES_FILE.
    device: str = "cpu"
    conventions: Conventions = field(default_factory=Conventions)
    limit: Limit | None = None  # If None, dense.py.jinja computes `found` and `expected`, and asserts nothing.
    timeout: float = 0
    calls: int = 0  # A rare fault needs this many calls to show.
    is_flaky: bool = False
    replays_a_graph: bool = False

    @property
    def problem(self) -> Problem:
        """The problem of the call that went wrong."""
        return (in_inference(self.case) if self.finding.in_inference else self.case).problem

    @property
    def tensor(self) -> str:
        """The output or gradient that the script tests."""
        problem, name = self.case.problem, self.finding.tensor or "out"
        return "out" if problem.is_packed and name not in (*problem.gradients, *problem.side_outputs) else name

    @property
    def test(self) -> str | None:
        """The branch of dense.py.jinja that shows the finding, or None if no script can show it."""
        problem, finding = self.case.problem, self.finding
        if finding.kind in ("exception", "crash", "timeout"):
            return "completes"
        if finding.kind == "not_repeatable" or self.is_flaky:
            return "not_repeatable"
        match finding.kind:
            case "type" | "shape" | "dtype" | "device" | "traced_shape" | "accepted_invalid" | "dropout_frozen":
                return finding.kind
            case "input_changed" | "out_of_bounds_write" | "output_overwritten":
                return finding.kind
            case "not_deterministic" | "not_batch_invariant":
                return finding.kind
            case "nan_lost" if finding.nan_in:
                return finding.kind
            case "dropout_rate" if problem.mask == "none" and not problem.causal:
                return finding.kind
            case "dropout_correlated" if finding.index and problem.rank == 4:
                return finding.kind
        return None if finding.kind == "wrong_kernel" or problem.huge else "values"

    @property
    def reference_arguments(self) -> str:
        """The keywords for `standalone.reference`, as code."""
        problem = self.problem
        arguments: dict[str, object] = {"scale": problem.effective_scale}
        if problem.heads != problem.kv_heads:
            arguments["group"] = problem.heads // problem.kv_heads
        if problem.left >= 0:
            arguments["left"] = problem.left
        if problem.is_causal or problem.mask_type == "causal_bias":
            arguments["right"] = 0
        elif problem.right >= 0:
            arguments["right"] = problem.right
        if problem.softcap:
            arguments["softcap"] = problem.softcap
        arguments |= {name: f"widen({name})" for name in features.per_head(problem)}
        if not problem.is_packed:
            arguments |= _dense_arguments(problem, self.conventions)
        return ", ".join(f"{name}={code}" for name, code in arguments.items())

    def render(self) -> str:
        problem = self.case.problem
        if isinstance(problem, packed.PackedProblem):
            body = _render_template("packed.py.jinja", script=self, packing=packed.Packing(problem))
        else:
            body = _render_template("dense.py.jinja", script=self, earlier_calls=earlier_calls(self.case))
        helpers = [source for name, source in _HELPERS.items() if f"{name}(" in body]
        return _render_template("script.py.jinja", script=self, helpers=helpers, body=body.strip())


def can_draw_values(problem: Problem) -> bool:
    """Returns whether a script can make inputs of this kind without a file of values."""
    is_captured = problem.data or (problem.pattern and _small_mask(problem) is None)
    return problem.values in VALUE_FORMULAS and not problem.is_rotated and not is_captured


def earlier_calls(case: Case) -> list[Case]:
    """Returns the calls before the case's own. Their values seldom matter, so normal noise may replace them."""
    calls = []
    for call in case.calls()[:-1]:
        if not can_draw_values(call.problem):
            call = replace(call, problem=replace(call.problem, values="normal", data=""))
        calls.append(call)
    return calls


def _dense_arguments(problem: Problem, conventions: Conventions) -> dict[str, object]:
    def per_item(numbers: list[int]) -> object:
        return numbers[0] if len(set(numbers)) == 1 else f"torch.tensor({numbers}).view(-1, 1, 1, 1)"

    arguments: dict[str, object] = {}
    offset = problem.causal_offset
    if problem.mask_type == "causal_bias":
        is_bottom_right = problem.mask == "lower_right"
    else:
        is_bottom_right = conventions.causal == "bottom_right" and not offset
        if problem.mask != "none":
            arguments["mask"] = "mask.cpu()" if problem.mask_dtype == "bool" else "widen(mask)"
    if is_bottom_right or offset is None:
        arguments["offset"] = per_item([length - problem.q_len for length in problem.key_lengths or [0]])
    elif offset:
        arguments["offset"] = offset
    mask_keys = problem.axis("mask_keys")
    if problem.lengths != "none" or mask_keys:
        arguments["length"] = per_item([min(length, mask_keys or length) for length in problem.key_lengths])
    if problem.dropout:
        arguments["dropout_factor"] = f"widen(kept) / (1 - {problem.dropout})"
    if conventions.empty_rows == "mean":
        arguments["empty_rows"] = '"mean"'
    return arguments


def _drawn_values(problem: Problem, name: str, shape: object) -> str:
    formula = VALUE_FORMULAS[problem.values].get(name, "{normal}")
    shift = round(math.sqrt(120 / math.sqrt(problem.head_dim or 1)), 2)  # This shift puts the scores near -120.
    return formula.format(normal=f"torch.randn({shape})", shift=shift, v_dim=problem.v_dim)


def _small_mask(problem: Problem) -> Any:
    """Returns the mask as a flat list of 0 and 1, or None if it is too large to write out."""
    if math.prod(problem.shape("mask")) > _MAX_LITERAL:
        return None
    return masks.visible_keys(problem).astype(int).ravel().tolist()


def _keys_in_reach(problem: Problem, row: int, conventions: Conventions) -> tuple[int, int]:
    """Returns the first and the last key that the row's position lets it see, in any batch item."""
    is_bottom_right = conventions.causal == "bottom_right"
    hidden = features.hidden_by_position(problem, slice(row, row + 1), bottom_right=is_bottom_right)
    seen = (~hidden.all(0).ravel()).nonzero()[0].tolist() or [problem.kv_len]
    return seen[0], seen[-1]


def _render_template(template: str, **values: object) -> str:
    """Renders a template with the given values, and with the modules and functions that all templates may use."""
    values |= {"features": features, "masks": masks, "packed": packed, "tensors": tensors, "VALUES_FILE": VALUES_FILE}
    values |= {"drawn_values": _drawn_values, "keys_in_reach": _keys_in_reach, "small_mask": _small_mask}
    values |= {"parts_of": parts_of}
    return render(template, {"torch_dtype": torch_dtype}, Path(__file__).parent, **values)
