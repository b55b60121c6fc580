"""Runs the command of examples/ascend_mask.py on a CPU, and on kernels that do not broadcast a mask's row."""

import re
import shlex
import shutil

import pytest

from folders import ROOT
from sdpa_harness.results.guard_verdicts import guard_verdicts
from sdpa_harness.results.runs import read_run

pytestmark = pytest.mark.slow

COMMAND = re.search("^sdpa-harness (.*)", (ROOT / "examples/ascend_mask.py").read_text(), re.MULTILINE)[1]
RAISES = """
import torch.nn.functional as F


def attention(query, key, value, attn_mask=None):
    if attn_mask is not None and attn_mask.shape[-2] != query.shape[-2]:
        raise RuntimeError("the mask needs a row for each query")
    return F.scaled_dot_product_attention(query, key, value, attn_mask)
"""


@pytest.mark.parametrize(
    ("backend", "code", "word"),
    [("default", 0, "not needed"), ("raises:attention", 1, "needed"), ("mine:masks_only_the_first_row", 1, "needed")],
)
def test_the_patch_is_needed_only_by_a_kernel_with_the_fault(cli, tmp_path, backend, code, word):
    pytest.importorskip("diffusers")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "raises.py").write_text(RAISES)
    done = cli(*shlex.split(COMMAND.replace("default", backend)), "--device=cpu", "--out=out")
    assert done.returncode == code, done.stdout + done.stderr
    assert [each.word for each in guard_verdicts(read_run(tmp_path / "out"))] == [word]
    assert "equal, bit for bit" in done.stdout
    assert ("transformer_blocks.0.attn2: " in done.stdout) == (word == "needed")
