"""Lets pytest run from a checkout in which the package is not installed."""

import sys
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parent / root) for root in ("harness", "cases")]

pytest_plugins = ["sdpa_harness.pytest_plugin"]
