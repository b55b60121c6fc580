"""Renders the text of a reproduction script, which needs only torch and the kernel.

The Jinja templates in this folder hold the calls and assertions. This module works out what goes into them: the
expressions that rebuild a case's tensors, and the arguments for the reference in `standalone`.
"""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jinja2

from sdpa_cases import Case, features, masks, tensors
from sdpa_cases.operands import distributions
from sdpa_cases.packed import JUNK, PackedProblem, Packing
from sdpa_cases.problem import Problem
from sdpa_cases.tensors import call_options
from sdpa_cases.values import torch_dtype
from sdpa_harness.checks.calls import in_inference
from sdpa_harness.diagnose import standalone
from sdpa_harness.diagnose.script_runs import Limit
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.results.records import Finding

VALUES_FILE = "values.bin"
_MAX_LITERAL = 20  # A mask of up to this many elements is written out.

# A script gets those of these functions and imports that it uses.
_HELPERS = (
    tensors.poisoned_buffer,
    tensors.fenced_buffer,
    tensors.untouched_buffer,
    standalone.place,
    standalone.snapshot,
    standalone.widen,
    standalone.rotate,
    standalone.reference,
)
_IMPORTS = {
    "contextlib.": "import contextlib",
    "faulthandler.": "import faulthandler",
    "Path(": "from pathlib import Path",
    "SimpleNamespace(": "from types import SimpleNamespace",
}

# These three tables say in torch what `sdpa_cases` does for its kinds of values, masks and invalid calls.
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
_HOLES = "(torch.rand(key.shape) < 0.6) | (key == (item + head + row) % {keys})"
_UNPADDED = "({keys} * torch.tensor([3, 1, 2, 4])[item % 4] // 4).clip(min=1)"
_MASK_FORMULAS = {
    "all": "key >= 0",
    "holes": _HOLES,
    "dead_rows": f"({_HOLES}) & ((item + head + row) % 3 != 1)",
    "padding": f"key < {_UNPADDED}",
    "left_padding": f"key >= {{keys}} - {_UNPADDED}",
    "window": "abs(row - key) <= {window}",
    "lower": "key <= row",
    "lower_right": "key <= row + {keys} - {rows}",
    "padded_lower": f"(key <= row + {{keys}} - {{rows}}) & (key >= {{keys}} - {_UNPADDED})",
    "late": "key >= min(128, {keys} - 1)",
    "one_dead_row": "(item > 0) | (head > 0) | (row != {rows} // 2)",
}
_INVALID_CALLS = {
    "long_v": "k = k[..., :-1, :]",
    "short_v": "v = v[..., :-1, :]",
    "no_kv_heads": "k = k[:, :0]",
    "long_mask": "k, v = k[..., :-1, :], v[..., :-1, :]",
    "short_mask": "mask = mask[..., :-1]",
}

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.filters["torch_dtype"] = torch_dtype
_TEMPLATES.globals.update(MARGIN=tensors.MARGIN, GARBAGE=JUNK)


@dataclass(frozen=True)
class Script:
    """All that decides the text of a script."""

    case: Case
    finding: Finding
    kernel: str = ""  # This code defines `attention`. Without it, whoever runs the script has to supply that name.
    seed: int | None = 0  # Values are drawn from torch's generator. With None, they are read from VALUES_FILE.
    device: str = "cpu"
    conventions: Conventions = field(default_factory=Conventions)
    limit: Limit | None = None  # Without one, a dense script computes `found` and `expected`, and asserts nothing.
    timeout: float = 0
    calls: int = 0  # A rare fault needs this many calls to show.
    is_flaky: bool = False
    replays_a_graph: bool = False

    @property
    def is_packed(self) -> bool:
        return isinstance(self.case.problem, PackedProblem)

    @property
    def tensor(self) -> str:
        """The output or gradient that the script tests."""
        problem, name = self.case.problem, self.finding.tensor or "out"
        return "out" if self.is_packed and name not in (*problem.gradients, *problem.side_outputs) else name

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
            case "nan_lost" if finding.nan_in:
                return finding.kind
            case "dropout_rate" if problem.mask == "none" and not problem.causal:
                return finding.kind
            case "dropout_correlated" if finding.index and problem.rank == 4:
                return finding.kind
        return None if finding.kind == "wrong_kernel" or problem.huge else "values"

    def render(self) -> str:
        body = _packed_body(self) if self.is_packed else _dense_body(self)
        return _TEMPLATES.get_template("script.py.jinja").render(
            script=self,
            imports=[line for use, line in _IMPORTS.items() if use in body],
            helpers=[inspect.getsource(helper) for helper in _HELPERS if f"{helper.__name__}(" in body],
            body=body.strip(),
        )


def can_draw_values(problem: Problem) -> bool:
    """Returns whether a script can make inputs of this kind without a file of values."""
    has_large_captured_mask = bool(problem.pattern) and math.prod(problem.shape("mask")) > _MAX_LITERAL
    is_captured = has_large_captured_mask or bool(problem.data)
    return problem.values in VALUE_FORMULAS and problem.rotary == "none" and not is_captured


def earlier_calls(case: Case) -> list[Case]:
    """Returns the calls before the case's own. Their values are unlikely to matter, so they are plain if need be."""
    calls = []
    for call in case.calls()[:-1]:
        if not can_draw_values(call.problem):
            call = replace(call, problem=replace(call.problem, values="normal", data=""))
        calls.append(call)
    return calls


def _dense_body(script: Script) -> str:
    case, finding = script.case, script.finding
    problem = (in_inference(case) if finding.in_inference else case).problem
    return _TEMPLATES.get_template("dense.py.jinja").render(
        script=script,
        problem=problem,
        finding=finding,
        test=script.test,
        name=script.tensor,
        limit=script.limit,
        per_head=features.per_head(problem),
        earlier_inputs=[_input_lines(call, case.problem.dtype, stored=False) for call in earlier_calls(case)],
        inputs=_input_lines(case, case.problem.dtype, stored=script.seed is None),
        hidden_keys=_hidden_keys(problem, script.conventions) if finding.kind == "hidden_keys" else None,
        reference_arguments=_arguments(_shared_settings(problem) | _dense_settings(problem, script.conventions)),
    )


def _input_lines(case: Case, script_dtype: str, *, stored: bool) -> list[str]:
    """Returns the lines that define q, k, v and options, and mask and grad_out if the case has them."""
    problem, placements = case.problem, case.call_placements()
    lines = _reading_lines(problem) if stored else []
    shared_buffers: dict[str, str] = {}
    for number, (name, placement) in enumerate(placements.items()):
        if (name, problem.mask_type) == ("mask", "causal_bias"):
            corner = "lower_right" if problem.mask == "lower_right" else "upper_left"
            lines.append("import torch.nn.attention.bias")
            lines.append(f"mask = torch.nn.attention.bias.causal_{corner}({problem.q_len}, {problem.kv_len})")
            continue
        shape = problem.at_rank(problem.shape(name) if stored else problem.distinct_shape(name))
        if stored:
            values = f"stored[{number}].view({shape})"
        elif name == "mask":
            lines += _mask_lines(problem, shape)
            values = "mask"
        else:
            values = _drawn_values(problem, name, shape)
        if shape != placement.shape:
            values = f"({values}).expand({placement.shape})"

        sharers = [each for each in placements.values() if placement.shared and each.shared == placement.shared]
        extent = max(each.end if problem.fenced else each.extent for each in sharers or [placement])
        dtype = "dtype" if problem.dtype_of(name) == script_dtype else torch_dtype(problem.dtype_of(name))
        buffer = f"{'fenced' if problem.fenced else 'poisoned'}_buffer({extent}, {dtype}, device)"
        if placement.shared and len(sharers) > 1:
            if placement.shared not in shared_buffers:
                shared_buffers[placement.shared] = f"shared{len(shared_buffers) or ''}"
                lines.append(f"{shared_buffers[placement.shared]} = {buffer}")
            buffer = shared_buffers[placement.shared]
        offset = f", offset={placement.offset}" if placement.offset else ""
        lines.append(f"{name} = place({buffer}, {values}, strides={placement.strides}{offset})")

    if problem.invalid in _INVALID_CALLS:
        lines.append(f"{_INVALID_CALLS[problem.invalid]}  # This makes the call invalid.")
    options = {name: repr(value) for name, value in (call_options(problem, None) | features.keywords(problem)).items()}
    if problem.mask != "none":
        options["attn_mask"] = "mask"
    if problem.rotary != "none":
        options["rotation"] = "(cos, sin, positions)"
    options |= {name: name for name in features.per_head(problem)}
    return [*lines, *_per_head_lines(problem), f"options = dict({_arguments(options)})"]


def _reading_lines(problem: Problem) -> list[str]:
    """Returns the lines that read the file of values into the list `stored`."""
    tables = vars(features.rotation(problem)) if problem.rotary != "none" else {}
    sizes = [math.prod(problem.shape(name)) for name in problem.tensors] + [table.size for table in tables.values()]
    lines = [
        f'stored = bytearray(Path(__file__).with_name("{VALUES_FILE}").read_bytes())',
        f"stored = torch.frombuffer(stored, dtype=torch.float64).split({sizes})",
    ]
    for number, (name, table) in enumerate(tables.items(), len(problem.tensors)):
        dtype = "torch.int64" if name == "positions" else "dtype"
        lines.append(f"{name} = stored[{number}].view({table.shape}).to(device, {dtype})")
    return lines


def _drawn_values(problem: Problem, name: str, shape: object) -> str:
    formula = VALUE_FORMULAS[problem.values].get(name, "{normal}")
    shift = round(distributions.shift(problem), 2) if problem.head_dim else 0
    return formula.format(normal=f"torch.randn({shape})", shift=shift, v_dim=problem.v_dim)


def _mask_lines(problem: Problem, shape: tuple[int, ...]) -> list[str]:
    """Returns the lines that leave the mask's values in `mask`."""
    if math.prod(shape) <= _MAX_LITERAL:
        visible = masks.visible_keys(problem).astype(int).ravel().tolist()
        lines = [f"mask = torch.tensor({visible}).bool().reshape({shape})"]
    else:
        sizes = (1, 1, 1, *problem.shape("mask"))[-4:]
        formula = _MASK_FORMULAS[problem.mask].format(rows=sizes[2], keys=sizes[3], window=problem.window)
        lines = [
            f'item, head, row, key = torch.meshgrid(*map(torch.arange, {sizes}), indexing="ij")',
            f"mask = ({formula}).reshape({shape})",
        ]
    if problem.mask_dtype != "bool":
        dtype = torch_dtype(problem.mask_dtype)
        fill = {"-inf": "-torch.inf", "min": f"torch.finfo({dtype}).min"}.get(problem.mask_fill, problem.mask_fill)
        bias = "randn" if masks.visible_bias(problem).any() else "zeros"
        lines.append(f"mask = torch.{bias}({shape}, dtype={dtype}).masked_fill(~mask, {fill})")
    return lines


def _per_head_lines(problem: Problem) -> list[str]:
    return [f"{name} = torch.tensor({numbers}, device=device)" for name, numbers in features.per_head(problem).items()]


def _hidden_keys(problem: Problem, conventions: Conventions) -> str:
    """Returns an expression that marks the keys which the middle row sees in no batch item and no head."""
    row, keys, is_bottom_right = (problem.q_len - 1) // 2, problem.kv_len, conventions.causal == "bottom_right"
    hidden = features.hidden_by_position(problem, slice(row, row + 1), bottom_right=is_bottom_right).all(0).ravel()
    seen = (~hidden).nonzero()[0].tolist() or [keys]
    by_position = f"(torch.arange({keys}) < {seen[0]}) | (torch.arange({keys}) > {seen[-1]})"
    if problem.mask == "none":
        return by_position
    by_mask = "(~mask)" if problem.mask_dtype == "bool" else "mask.isinf()"
    by_mask += f".expand({problem.at_rank(problem.score_shape)})[..., {row}, :].reshape(-1, {keys}).all(0).cpu()"
    return f"{by_mask} | {by_position}" if hidden.any() else by_mask


def _shared_settings(problem: Problem) -> dict[str, object]:
    """Returns the arguments of `standalone.reference` that dense and packed cases have in common, as code."""
    settings: dict[str, object] = {"scale": problem.effective_scale}
    if problem.heads != problem.kv_heads:
        settings["group"] = problem.heads // problem.kv_heads
    if problem.left >= 0:
        settings["left"] = problem.left
    if problem.is_causal or problem.mask_type == "causal_bias":
        settings["right"] = 0
    elif problem.right >= 0:
        settings["right"] = problem.right
    if problem.softcap:
        settings["softcap"] = problem.softcap
    return settings | {name: f"widen({name})" for name in features.per_head(problem)}


def _dense_settings(problem: Problem, conventions: Conventions) -> dict[str, object]:
    def per_item(numbers: list[int]) -> object:
        return numbers[0] if len(set(numbers)) == 1 else f"torch.tensor({numbers}).view(-1, 1, 1, 1)"

    settings: dict[str, object] = {}
    offset = problem.causal_offset
    if problem.mask_type == "causal_bias":
        is_bottom_right = problem.mask == "lower_right"
    else:
        is_bottom_right = conventions.causal == "bottom_right" and not offset
        if problem.mask != "none":
            settings["mask"] = "mask.cpu()" if problem.mask_dtype == "bool" else "widen(mask)"
    if is_bottom_right or offset is None:
        settings["offset"] = per_item([length - problem.q_len for length in problem.key_lengths or [0]])
    elif offset:
        settings["offset"] = offset
    if problem.lengths != "none" or problem.mask_keys:
        settings["length"] = per_item([min(length, problem.mask_keys or length) for length in problem.key_lengths])
    if problem.dropout:
        settings["dropout_factor"] = f"widen(kept) / (1 - {problem.dropout})"
    if conventions.empty_rows == "mean":
        settings["empty_rows"] = '"mean"'
    return settings


def _packed_body(script: Script) -> str:
    problem = script.case.problem
    assert isinstance(problem, PackedProblem)
    packing, cache_scales = Packing(problem), features.CACHE_SCALES if problem.fp8_cache else {}
    buffer_lines = []
    for name in ("q", "k", "v", "out"):
        placement, kind = packing.placement(name), "fenced" if problem.fenced else "poisoned"
        if problem.far and name in ("k", "v"):
            kind = "untouched"
        extent = placement.end if problem.fenced else placement.extent
        buffer = f"{kind}_buffer({extent}, {'torch.float8_e4m3fn' if name in cache_scales else 'dtype'}, device)"
        buffer_lines.append(f"{name} = {buffer}.as_strided({placement.shape}, {placement.strides}, MARGIN).detach()")

    new_values = {name: _drawn_values(problem, name, f"len(used), *{name}.shape[-2:]") for name in "kv"}
    new_values["q"] = _drawn_values(problem, "q", "q.shape")
    options = {name: name for name in features.per_head(problem)}
    if problem.lse:
        options["return_lse"] = "True"
    for name, scale in cache_scales.items():
        new_values[name] = f"(({new_values[name]}) / {scale}).clamp(-{features.LARGEST_FP8}, {features.LARGEST_FP8})"
        options[f"{name}_scale"] = f"torch.tensor({scale}, device=device)"
    return _TEMPLATES.get_template("packed.py.jinja").render(
        script=script,
        problem=problem,
        finding=script.finding,
        name=script.tensor,
        limit=script.limit,
        packing=packing,
        buffers=buffer_lines + _per_head_lines(problem),
        new_values=new_values,
        options=_arguments(options),
        reference_arguments=_arguments(_shared_settings(problem)),
    )


def _arguments(keywords: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={code}" for name, code in keywords.items())
