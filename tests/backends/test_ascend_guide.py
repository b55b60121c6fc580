"""Runs the steps of docs/ascend-mask.md that need no NPU, as the page gives them."""

import re
import shlex
import shutil

import pytest

from folders import ROOT
from sdpa_harness.results.guard_verdicts import guard_verdicts
from sdpa_harness.results.runs import read_run

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/ascend-mask.md").read_text()
KERNEL, GLUE = re.findall("```python\n(.*?)```", PAGE, re.DOTALL)
ON_A_CPU, ON_THE_IMITATION, ON_AN_NPU = "".join(re.findall("```sh\n(.*?)```", PAGE, re.DOTALL)).splitlines()
SILENTLY_WRONG = ON_THE_IMITATION.replace("no_broadcast:attention", "mine:masks_only_the_first_row")


@pytest.mark.parametrize(
    ("line", "code", "word"),
    [(ON_A_CPU, 0, "not needed"), (ON_THE_IMITATION, 1, "needed"), (SILENTLY_WRONG, 1, "needed")],
)
def test_the_commands_for_a_cpu_end_as_the_page_says(cli, tmp_path, line, code, word):
    pytest.importorskip("diffusers")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / KERNEL.split()[1]).write_text(KERNEL)
    done = cli(*shlex.split(line)[1:], "--out=out")
    assert done.returncode == code, done.stdout + done.stderr
    assert [each.word for each in guard_verdicts(read_run(tmp_path / "out"))] == [word]
    assert "equal, bit for bit" in done.stdout
    assert ("transformer_blocks.0.attn2: " in done.stdout) == (word == "needed")
    assert ON_A_CPU.replace("--device cpu", "--device npu") == ON_AN_NPU


def test_the_glue_prints_what_the_page_shows(capsys):
    pytest.importorskip("diffusers", minversion="0.43")
    exec(GLUE, {})
    assert f"```text\n{capsys.readouterr().out}```" in PAGE
