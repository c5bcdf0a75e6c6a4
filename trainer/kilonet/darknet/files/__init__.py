"""Reads and writes Darknet's .weights and .data files, and exports any network as a cfg with its weights."""
