import importlib.util
import shutil

import pytest

from folders import ROOT
from sdpa_harness.results.run_file import read_run


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_the_triton_example_conforms(program, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    (tmp_path / "conftest.py").write_text("import os\nos.environ['TRITON_INTERPRET'] = '1'")
    done = program("pytest", "-p", "sdpa_harness.pytest_plugin", "-k", "not grad and lk40", "--sdpa-out=out")
    assert done.returncode == 0, done.stdout
    assert sum(result.status == "pass" for result in read_run(tmp_path / "out").results) >= 3
