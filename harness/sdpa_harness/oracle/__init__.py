"""Computes attention in float64, and how far a correct kernel may be from that, and compares outputs with both."""
