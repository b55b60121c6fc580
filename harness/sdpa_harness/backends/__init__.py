"""Defines backends, which compute attention. `families` holds the built-in ones, and `registry` lists them."""
