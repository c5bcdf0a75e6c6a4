"""The CPU backend: loops compiled by numba, and run by a pool of threads."""
