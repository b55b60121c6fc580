"""Starts, asks, times and replaces worker processes. Nothing here knows of attention."""
