"""Tests the harness itself: correct variants of a tiled kernel must pass, and versions with a planted bug must fail."""
