"""Darknet's .weights and .data files, and writing a network as a cfg."""
