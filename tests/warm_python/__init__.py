"""Starts the tests' Python processes in milliseconds, by forking them from a server that has imported torch.

While `warm_python` lasts, `sys.executable` names a launcher that acts as `python` does. So the product's own workers
start quickly too, and the product needs to know nothing of it. The launcher has another pid than the program, and torch
is already imported there. A test for which that matters asks for the fixture `cold_start`.
"""

import contextlib
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from folders import ROOT

REAL_PYTHON = sys.executable
SOURCE_PATH = os.pathsep.join(str(ROOT / root) for root in ("harness", "cases"))
HERE = Path(__file__).parent


@contextlib.contextmanager
def warm_python():
    if sys.platform != "linux":  # Apple's frameworks do not work in a fork.
        yield
        return
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        address, launcher = os.path.join(folder, "socket"), Path(folder, "python")
        listener.bind(address)
        listener.listen()
        command = shlex.join([REAL_PYTHON, "-I", "-S", str(HERE / "launcher.py"), address])
        launcher.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        launcher.chmod(0o700)
        # Under -c, the server's frames in a crash dump look like those of the product's own start of a worker.
        source = (HERE / "server.py").read_text()
        # The server ends when its stdin closes, so it cannot outlive a killed pytest.
        with subprocess.Popen(
            [REAL_PYTHON, "-c", source, str(listener.fileno()), launcher],
            env={**os.environ, "PYTHONPATH": SOURCE_PATH},
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        ):
            sys.executable = str(launcher)
            listener.close()
            try:
                yield
            finally:
                sys.executable = REAL_PYTHON
