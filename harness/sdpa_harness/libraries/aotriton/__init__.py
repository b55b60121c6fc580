"""Holds what is particular to aotriton."""
