"""Fails unless torch is the build that a leg's name says: require_torch.py VERSION|nightly TOOLKIT"""

import datetime
import re
import sys
from importlib import metadata

wanted, toolkit = sys.argv[1:]
found = metadata.version("torch")
version, _, suffix = found.partition("+")
if not suffix.startswith(toolkit):
    sys.exit(f"this leg has torch {found}, and needs a {toolkit} build")
if wanted == "nightly":
    built = re.search("dev([0-9]{8})", version)
    if not built or built[1] < f"{datetime.date.today() - datetime.timedelta(days=7):%Y%m%d}":
        sys.exit(f"this leg has torch {found}, and needs a nightly of the last 7 days")
elif version != wanted:
    sys.exit(f"this leg has torch {found}, and needs the latest release, {wanted}")
