"""Runs the steps of docs/ascend-mask.md that need no NPU, as the page gives them."""

import re
import shlex
import sys

import pytest

from folders import ROOT

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/ascend-mask.md").read_text()
MODEL, GLUE = re.findall("```python\n(.*?)```", PAGE, re.DOTALL)
*ON_A_CPU, ON_AN_NPU = "".join(re.findall("```sh\n(.*?)```", PAGE, re.DOTALL)).splitlines()


def test_the_commands_for_a_cpu_end_as_the_page_says(cli, tmp_path):
    pytest.importorskip("diffusers")
    (tmp_path / MODEL.split()[1]).write_text(MODEL)
    commands = ([sys.executable if word == "python" else word for word in shlex.split(line)] for line in ON_A_CPU)
    _, listed, replayed = done = [cli(*words[1:]) for words in commands]
    assert [each.returncode for each in done] == [0, 0, 0], [each.stdout + each.stderr for each in done]
    assert re.fullmatch(r"bf16-b2-h2-lq64-lk12-\S*-mtype:additive-mshape:bh1k-fill:-1e4\S*\n", listed.stdout)
    assert "no reason to drop expand-mask" in replayed.stdout
    assert ON_A_CPU[-1].replace("--device cpu", "--device npu") == ON_AN_NPU


def test_the_glue_prints_what_the_page_shows(capsys):
    pytest.importorskip("diffusers", minversion="0.43")
    exec(GLUE, {})
    assert f"```text\n{capsys.readouterr().out}```" in PAGE
