"""Sets SDPA_PYTHON to a Python that has the harness and all the job's packages, and leaves those as they are.

The harness goes into a temporary environment on top of the job's. So pip needs no right to write there, and a
self-hosted runner does not keep an old harness for its next job.
"""

import ast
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

    # The packages are copied. A build would need a new setuptools, and leave a container's files in the source.
    for package in ("harness/sdpa_harness", "cases/sdpa_cases"):
        shutil.copytree(SOURCE / package, packages / Path(package).name)
    # Python 3.10 cannot read TOML, and this array is a Python list too.
    listed = re.findall(
        r"^dependencies = (\[.*?^\])", (SOURCE / "pyproject.toml").read_text(), re.MULTILINE | re.DOTALL
    )
    # pip never hears of torch. It would replace a vendor's 2.4.0a0, and a job that only reports needs none.
    needed = [each for each in ast.literal_eval(listed[0]) if not re.match(r"torch\b", each)]
    if find_spec("torch") and find_spec("numpy"):  # This torch may work with no other numpy.
        needed.append(f"numpy=={metadata.version('numpy')}")
    pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-warn-conflicts"]
    subprocess.run([*pip, *needed], check=True, cwd=folder)  # Python imports from the working directory.
    return python


if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit(f"sdpa-harness needs Python 3.10 or later, and the job's python3 is {sys.version.split()[0]}")
if os.environ["CONTAINER"] and shutil.which("git"):
    # Another user owns the checkout, so git refuses to read it. The container's home is a temporary folder.
    subprocess.run(["git", "config", "--global", "--add", "safe.directory", "*"], check=True)
with open(os.environ["GITHUB_ENV"], "a") as variables:
    print(f"SDPA_PYTHON={sys.executable if find_spec('sdpa_harness') else install()}", file=variables)
