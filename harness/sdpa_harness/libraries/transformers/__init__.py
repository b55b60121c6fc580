"""Holds what is particular to transformers."""
