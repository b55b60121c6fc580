"""Tests the harness itself: a tiled kernel must pass in its correct variants, and fail with each planted fault."""
