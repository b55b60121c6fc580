"""Turns a case into tensors: their values, their masks, and their layouts in memory."""
