"""Sets SDPA_PYTHON to a Python that has the harness and all the job's packages, and leaves those as they are.

The harness goes into a temporary environment on top of the job's. So pip needs no right to write there, and a
self-hosted runner does not keep an old harness for its next job.
"""

import os
import re
import shutil
import site
import subprocess
import sys
import tempfile
import venv
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[3]


def install() -> str:
    folder = Path(tempfile.mkdtemp(prefix="sdpa-python-", dir=os.environ["RUNNER_TEMP"]))
    venv.create(folder, symlinks=True, with_pip=not find_spec("pip"))
    python, packages = str(folder / "bin/python"), next(folder.glob("lib/*/site-packages"))
    # Not `system_site_packages`, which misses a torch that lives in a virtual environment.
    sites = [path for path in sys.path if path in (site.getusersitepackages(), *site.getsitepackages())]
    (packages / "job.pth").write_text("".join(f"import site; site.addsitedir({path!r})\n" for path in sites))

    pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "--no-deps", SOURCE], check=True)
    # pip never hears of torch. It would replace a vendor's 2.4.0a0, and a job that only reports needs none.
    (harness,) = metadata.distributions(name="sdpa-harness", path=[str(packages)])
    needed = [each for each in harness.requires or () if not re.match(r"torch\b|.*\bextra ==", each)]
    if find_spec("torch") and find_spec("numpy"):  # This torch may work with no other numpy.
        needed.append(f"numpy=={metadata.version('numpy')}")
    subprocess.run([*pip, "--no-warn-conflicts", *needed], check=True)
    return python


if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit(f"sdpa-harness needs Python 3.10 or later, and the job's python3 is {sys.version.split()[0]}")
if os.environ["CONTAINER"] and shutil.which("git"):
    # Another user owns the checkout, so git refuses to read it. The container's home is a temporary folder.
    subprocess.run(["git", "config", "--global", "--add", "safe.directory", "*"], check=True)
with open(os.environ["GITHUB_ENV"], "a") as variables:
    print(f"SDPA_PYTHON={sys.executable if find_spec('sdpa_harness') else install()}", file=variables)
