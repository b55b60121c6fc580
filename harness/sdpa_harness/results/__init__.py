"""Defines results, the files that hold them, and the rules for passing a run. Nothing here imports torch."""
