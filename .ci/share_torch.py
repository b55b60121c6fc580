"""Makes this interpreter's torch visible in another environment: share_torch.py cuda|rocm SITE_PACKAGES"""

import sys
from pathlib import Path

import torch

wanted, site_packages = sys.argv[1:]
found = "rocm" if torch.version.hip else "cuda" if torch.version.cuda else "cpu"
if found != wanted:
    sys.exit(f"{sys.executable} has torch {torch.__version__}, a {found} build; this environment needs a {wanted} one")
Path(site_packages, "runner_torch.pth").write_text(f"{Path(torch.__file__).parent.parent}\n")
