"""Runs a planned graph on one device: the replica, its buffers and programs, and tools that measure or check them."""
