"""Intercepts the SDPA calls of a running program, to record them as cases and to judge them."""
