"""Shrinks a failing case, finds the conditions that it needs, and writes a script that shows it. Also has a fuzzer."""
