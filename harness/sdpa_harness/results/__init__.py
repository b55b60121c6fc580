"""Defines results, the files that hold them, and the judge that decides what they mean. Nothing here imports torch."""
