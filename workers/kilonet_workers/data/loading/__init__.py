"""Loader processes, and the batches that they decode."""
