"""Proves the verdict on any machine: a tiled kernel must pass in its correct variants, and fail with each fault."""
