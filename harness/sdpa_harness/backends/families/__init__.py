"""Each module here holds one family of built-in backends, and lists them in BACKENDS."""
