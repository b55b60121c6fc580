"""Holds what is particular to jax."""
