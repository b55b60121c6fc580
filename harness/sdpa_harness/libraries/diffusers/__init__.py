"""Holds what is particular to diffusers."""
