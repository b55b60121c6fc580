"""Shrinks a failure, finds its trigger and writes a script that shows it. It also fuzzes for new failures."""
