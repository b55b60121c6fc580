import importlib.util
import re
import shutil
from pathlib import Path

import pytest

from builders import check_here
from sdpa_cases import Case, layouts
from sdpa_cases.placement import Placement
from sdpa_harness.results.run_file import read_run


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_the_triton_example_conforms(program, tmp_path):
    shutil.copytree(Path(__file__).parent.parent / "examples", tmp_path, dirs_exist_ok=True)
    (tmp_path / "conftest.py").write_text("import os\nos.environ['TRITON_INTERPRET'] = '1'")
    done = program("pytest", "-p", "sdpa_harness.pytest_plugin", "-k", "not grad and lk40", "--sdpa-out=out")
    assert done.returncode == 0, done.stdout
    assert sum(result.status == "pass" for result in read_run(tmp_path / "out").results) >= 3


EXTENDING = (Path(__file__).parents[1] / "docs/extending.md").read_text()


def test_the_backend_guard_and_layout_of_the_docs_run_together(cli, tmp_path):
    (tmp_path / "docs.py").write_text("\n".join(re.findall("```python\n(.*?)```", EXTENDING, re.DOTALL)))
    done = cli("run", "--suite=docs:cases", "--backend=docs:attention", "--guard=docs:copy_value", "--out=out")
    assert [result.status for result in read_run(tmp_path / "out").results] == ["pass"] * 4, done.stdout


def test_the_layout_of_the_docs_can_be_built_in(monkeypatch):
    name, function = re.search('`"(\\w+)": (lambda .*?)`', EXTENDING).groups()
    monkeypatch.setitem(layouts.LAYOUTS, name, eval(function, {"Placement": Placement}))
    monkeypatch.setattr(layouts, "layout_names", layouts.layout_names.__wrapped__)
    assert Case.of(v_layout=name).inputs().v.stride() == (272, 544, 16, 1)
    assert check_here("cpu", v_layout=name).status == "pass"
