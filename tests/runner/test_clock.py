import os
import signal
import subprocess
import sys
import tempfile
import time

from processes import wait_until
from sdpa_harness.runner.channel import CLOCK_BYTES, Clock
from warm_python import SOURCE_PATH

BUSY_WORKER = """
import sys
from sdpa_harness.runner.channel import Clock

clock = Clock(int(sys.argv[1]))
while True:
    clock.start_call()
    clock.end_call()
"""


def test_a_worker_that_loses_the_cpu_while_it_sets_its_clock_has_not_hung(cold_start):
    with tempfile.TemporaryFile() as shared:
        shared.truncate(CLOCK_BYTES)
        clock, limit = Clock(shared.fileno()), time.monotonic() / 2
        command = [sys.executable, "-c", BUSY_WORKER, str(shared.fileno())]
        with subprocess.Popen(
            command, pass_fds=[shared.fileno()], env={**os.environ, "PYTHONPATH": SOURCE_PATH}
        ) as worker:
            try:
                wait_until(lambda: clock.read().made_a_call)
                for _ in range(100):
                    worker.send_signal(signal.SIGSTOP)
                    os.waitpid(worker.pid, os.WUNTRACED)
                    assert clock.overrun(limit, limit, limit) is None
                    worker.send_signal(signal.SIGCONT)
                    time.sleep(0.002)
            finally:
                worker.kill()
