"""Preparing a data set for training: downloading, checking and packing it, and generating the demo's."""
