"""Builds covering arrays and measures coverage. Both use one set of factors, so they cannot drift apart."""
