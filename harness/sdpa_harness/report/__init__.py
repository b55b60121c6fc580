"""Shows a run to a person. Nothing here imports torch."""
