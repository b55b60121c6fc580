"""The suite that one would write without the harness, making the kernel calls in calls.json."""

import json
from pathlib import Path

import bare_calls
import pytest
import torch

from sdpa_cases import Case
from sdpa_cases.operands.values import values
from sdpa_harness.oracle.torch_math import math_outputs


@pytest.mark.parametrize("made", json.loads(Path("calls.json").read_text()))
def test_attention(made):
    case = Case.from_id(made[0])
    values.cache_clear()  # each test builds its own
    inputs = case.inputs()
    expected = math_outputs(case.problem, torch.device("cpu"))
    out, gradients = bare_calls.call(case.problem, inputs, *made[1:])
    for found, wanted in zip((out, *gradients), expected.values(), strict=False):
        if not case.problem.dropout:
            torch.testing.assert_close(found.double().reshape(wanted.shape), wanted, atol=2e-2, rtol=2e-2)
