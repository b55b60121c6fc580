"""Holds what is particular to pytorch."""
