"""Asks each library what a call means. Run as a script, this file writes the answers into docs/libraries.md."""

import functools
import math
import re

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from folders import ROOT
from sdpa_cases import Case
from sdpa_harness.backends import CallResult, Declined
from sdpa_harness.backends.loading import load_backend
from sdpa_harness.targets import Target

PAGE = ROOT / "docs/libraries.md"
TABLE = re.compile(r"\| Call \|.*?\n\n", re.DOTALL)
COLUMNS = {
    "`math`": ("math", {}),
    "`onnx-torch`": ("onnx-torch", {}),
    "`onnxruntime`, oldest opset": ("onnxruntime", {}),
    "`onnxruntime`, 25": ("onnxruntime", {"opset": 25}),
    "`onnx-reference`": ("onnx-reference", {}),
    "`xla`": ("xla", {}),
    "`flex-eager`": ("flex-eager", {}),
}
ROWS, KEYS, CAP = 3, 8, 0.5
ROW, KEY = torch.arange(ROWS)[:, None], torch.arange(KEYS)
ADDITIVE = {"mask_type": "additive"}
DEAD = {"mask": "one_dead_row"}


def hiding(hidden):
    return lambda scores: scores.masked_fill(hidden, -math.inf)


def capped(scores):
    return CAP * (scores / CAP).tanh()


TOP_LEFT = hiding(KEY > ROW)
CORNERS = {"top left": TOP_LEFT, "bottom right": hiding(KEY > ROW + KEYS - ROWS)}
DEAD_ROW = {"zeros": hiding(ROW == 1), "mean of V": lambda scores: scores.masked_fill(ROW == 1, 0)}
STAGES = {"Q·K": lambda scores: scores, "capped": capped, "masked": TOP_LEFT}

# Each call's axes, or several spellings of them, and what its scores may be taken to be.
QUESTIONS = {
    "Causal, with more keys than queries": ([{"causal": True}], CORNERS),
    "Causal, after a past": ([{"causal": True, "past": KEYS - ROWS}], CORNERS),
    "Causal, with key lengths": (
        [{"causal": True, "lengths": "ragged", "offset": offset} for offset in ("", "end")],
        {"top left": TOP_LEFT, "ends at the length": hiding(KEY > ROW + 6 - ROWS)},
    ),
    "Causal, and a float mask": ([{"and_causal": True, "mask": "lower_right", **ADDITIVE}], {"both": TOP_LEFT}),
    "Causal, and a mask with one row": (
        [{"and_causal": True, "mask": "all", "mask_shape": "111k"}],
        {"both": TOP_LEFT, "first key alone": hiding(KEY > 0)},
    ),
    "A row of False": ([DEAD], DEAD_ROW),
    "A row of -inf": ([DEAD | ADDITIVE], DEAD_ROW),
    "A row of `finfo.min`": ([DEAD | ADDITIVE | {"mask_fill": "min"}], DEAD_ROW),
    "A softcap, and causal": (
        [{"causal": True, "softcap": CAP}],
        {"cap first": lambda scores: TOP_LEFT(capped(scores)), "mask first": lambda scores: capped(TOP_LEFT(scores))},
    ),
    "`qk_matmul_output_mode` 0": ([{"causal": True, "softcap": CAP, "scores": "raw"}], STAGES),
    "`qk_matmul_output_mode` 1": ([{"causal": True, "softcap": CAP, "scores": "capped"}], STAGES),
    "A negative scale": ([{"scale": -0.25}], {"taken": lambda scores: scores}),
    "float64, head dim 24": (
        [{"dtype": "fp64", "head_dim": 24}],
        {"float64": lambda scores: scores, "as float32": lambda scores: scores},
    ),
}


@functools.cache
def backend(name):
    return load_backend(Target(name))


def meaning(name, axes, readings):
    case = Case.of(batch=1, heads=1, q_len=ROWS, kv_len=KEYS, **axes)
    inputs, answer = case.inputs(), CallResult()
    try:
        with sdpa_kernel(SDPBackend.MATH):
            backend(name).run(case.problem, inputs, None, answer, interleave=False)
    except Declined:
        return "-"
    except (RuntimeError, ValueError):
        return "raises"
    scores = inputs.q.double() @ inputs.k.double().mT * case.problem.effective_scale
    found = answer.outputs.get("scores", answer.outputs["out"]).double()
    for text, reading in readings.items():
        read = reading(scores)
        expected = read if "scores" in axes else read.softmax(-1).nan_to_num() @ inputs.v.double()
        if torch.allclose(found, expected, rtol=0, atol=1e-12 if text == "float64" else 1e-4):
            return text
    return "NaN" if found.isnan().any() else "other"


def table():
    lines = [["Call", *COLUMNS], ["---"] * (1 + len(COLUMNS))]
    for question, (spellings, readings) in QUESTIONS.items():
        cells = [
            {meaning(name, axes | more, readings) for axes in spellings} - {"-"} for name, more in COLUMNS.values()
        ]
        lines.append([question, *(cell.pop() if len(cell) == 1 else "either" if cell else "-" for cell in cells)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n"


@pytest.mark.slow
def test_the_table_in_the_docs_is_true():
    for name, _ in COLUMNS.values():
        if reason := backend(name).why_unavailable(torch.device("cpu")):
            pytest.skip(reason)
    assert TABLE.search(PAGE.read_text())[0] == table()


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text(), count=1))
