"""Seeing the SDPA calls of a running program: as cases to record, and as calls to judge."""
