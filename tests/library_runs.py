"""Runs an example suite and its library's reproductions, each in a process of its own, since both change theirs."""

import json
import os
import subprocess
import sys

import pytest
import torch

from folders import ROOT
from sdpa_harness.backends.loading import BUILT_IN
from sdpa_harness.results.known_issues import load_known_issues

SHIPPED = {issue.id: issue for issue in load_known_issues()}

# They share one process, because importing the library takes far longer than any of them.
REPRODUCE = """
import json, sys

failing = []
for name, source in json.load(sys.stdin).items():
    try:
        exec(source, {})
    except AssertionError:
        failing.append(name)
print(json.dumps(failing))
"""


def python(*words, **options):
    roots = [str(ROOT / "harness"), str(ROOT / "cases"), os.environ.get("PYTHONPATH")]
    environ = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, roots)), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, *map(str, words)], env=environ, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_example(suite, backends, folder):
    """Returns the results of the checks that were executed. Nothing new may be wrong in them."""
    if reason := BUILT_IN[backends[0]].why_unavailable(torch.device("cpu")):
        pytest.skip(reason)
    named = (f"--{option}={backend}" for backend in backends for option in ("backend", "require"))
    options = ("--guard=none", "--baseline=none", "--device=cpu", "--jobs=1", f"--out={folder}")
    python("-m", "sdpa_harness", "run", "--suite", ROOT / "examples" / suite, *named, *options)
    lines = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    return [line for line in lines if line.get("status") not in (None, "unsupported")]


def issues_seen(results):
    return {finding["known"] for result in results for finding in result["findings"]}


def issues_reproduced(ids):
    sources = json.dumps({name: SHIPPED[name].reproduction for name in ids})
    return set(json.loads(python("-c", REPRODUCE, input=sources).splitlines()[-1]))
