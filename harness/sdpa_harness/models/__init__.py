"""Runs whole models, a team's own or the built-in ones, and compares what they compute with a patch off and on."""
