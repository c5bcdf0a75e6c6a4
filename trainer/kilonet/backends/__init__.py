"""Backends, which bind the graph's ops to code that runs them on a device."""
