"""Runs the command line as `python -m sdpa_harness`."""

from sdpa_harness.cli import main

main()
