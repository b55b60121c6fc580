"""What the right answer is, and how far a correct kernel may be from it."""
