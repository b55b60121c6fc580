import os
import signal
import subprocess
import sys

import pytest

from folders import TESTS
from warm_python import REAL_PYTHON, SOURCE_PATH, warm_python

# Under xdist each process has one core, where torch's spinning threads would make small tensors many times slower.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def warm_start():
    with warm_python():
        yield


@pytest.fixture
def cold_start(monkeypatch):
    """Makes this test's processes start as a user's do, each of which takes seconds to import torch."""
    monkeypatch.setattr(sys, "executable", REAL_PYTHON)


@pytest.fixture
def program(tmp_path):
    """Runs a Python module as a user would: in a folder of their own, which holds their kernels."""
    (tmp_path / "mine.py").write_text((TESTS / "sample_kernels.py").read_text())

    def run(*words, wait=True):
        environ = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        process = subprocess.Popen(
            [sys.executable, "-m", *map(str, words)],
            cwd=tmp_path,
            env={**environ, "PYTHONPATH": SOURCE_PATH, "CUDA_VISIBLE_DEVICES": ""},
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        )
        if not wait:
            return process
        stdout, stderr = process.communicate(timeout=600)
        return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)

    return run


@pytest.fixture
def cli(program):
    return lambda *words, **options: program("sdpa_harness", *words, **options)


@pytest.fixture
def run_pytest(program, tmp_path):
    def run(source, *words):
        (tmp_path / "checks").mkdir(exist_ok=True)
        (tmp_path / "checks/test_theirs.py").write_text(source)
        return program("pytest", "-p", "sdpa_harness.pytest_plugin", "-q", *words)

    return run
