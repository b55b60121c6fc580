"""Names the set of all backends, without importing torch."""

EVERY_BACKEND = "*"  # As the name of a suite, this asks for all backends, those of the registries too.
