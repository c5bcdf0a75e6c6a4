"""Backends bind the graph's ops to code that runs them."""
