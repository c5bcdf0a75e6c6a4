"""The CPU backend: compiled loops, which threads share in pieces."""
