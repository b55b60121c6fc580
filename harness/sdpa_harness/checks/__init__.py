"""One check, from its case to its result. Nothing here knows of processes."""
