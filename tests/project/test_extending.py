"""Runs the examples of docs/contributing.md. Those that build something in are applied to a copy of the source."""

import csv
import os
import re
import shutil
import subprocess
import sys

import pytest

from folders import ROOT
from sdpa_harness.results.runs import read_run

EXAMPLES = re.findall("```python\n(.*?)```", (ROOT / "docs/contributing.md").read_text(), re.DOTALL)


def test_a_users_guard_runs_on_cases_with_stated_strides(cli, tmp_path):
    cases = "from sdpa_cases import grid\ncases = grid(q_len=[8, 9], kv_len=17, v_layout='272x544x16x1')"
    (tmp_path / "docs.py").write_text("\n".join([*(each for each in EXAMPLES if not each.startswith("#")), cases]))
    done = cli("run", "--suite=docs:cases", "--backend=math", "--guard=docs:copy_value", "--out=out")
    assert [result.status for result in read_run(tmp_path / "out").results] == ["pass"] * 4, done.stdout


@pytest.fixture
def extended(tmp_path):
    for root in ("harness", "cases"):
        shutil.copytree(ROOT / root, tmp_path / root)
    for place, _, text in (each.partition("\n") for each in EXAMPLES if each.startswith("#")):
        name, _, anchor = place.removeprefix("# ").partition(", after ")
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(re.sub(rf"    {anchor}.*\n", rf"\g<0>{text}", path.read_text(), count=1) if anchor else text)

    def run(*words):
        environ = {**os.environ, "PYTHONPATH": os.pathsep.join(str(tmp_path / root) for root in ("harness", "cases"))}
        return subprocess.run([sys.executable, "-m", *words], cwd=tmp_path, env=environ, capture_output=True, text=True)

    return run


@pytest.mark.slow
def test_an_axis_a_layout_and_a_backend_each_take_one_place(extended, tmp_path):
    (tmp_path / "new.toml").write_text('chunk_size = [0, 2]\nv_layout = "hbsd"')
    listed = extended("sdpa_harness", "list", "cases", "--suite=new.toml", "--where=chunk_size=1..")
    assert listed.stdout.split() == ["fp32-b2-h3-lq17-lk17-d16-chunk2-v:hbsd"], listed.stderr
    done = extended("sdpa_harness", "run", "--suite=new.toml", "--backend=textbook", "--guard=none", "--out=out")
    extended("sdpa_harness", "report", "out", "--out=out", "--format=csv")
    rows = list(csv.DictReader((tmp_path / "out/results.csv").read_text().splitlines()))
    assert [row["reason"] or row["status"] for row in rows] == ["has no chunk_size", "pass"], done.stdout
    assert [row["chunk_size"] for row in rows] == ["2", "0"]


@pytest.mark.slow
def test_a_new_layout_only_adds_to_pr(extended, tmp_path):
    ids = tmp_path / "cases/sdpa_cases/suites/ids/pr.txt"
    before = ids.read_text()
    assert extended("sdpa_cases.suites.top_up").returncode == 0
    added = ids.read_text().removeprefix(before).split()
    assert 0 < len(added) < 200
    assert all(":hbsd" in case_id for case_id in added)
