"""Runs one check (a test case on one attention backend) and gives its result. No worker process is managed here."""
