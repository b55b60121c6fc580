"""Covering arrays, and what a list of cases covers. Both use one set of factors, so they cannot drift apart."""
