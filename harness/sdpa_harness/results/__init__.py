"""Defines results, the files that hold them, and what they add up to. Nothing here imports torch."""
