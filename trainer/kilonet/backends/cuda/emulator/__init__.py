"""Runs the unchanged `.cu` files on the CPU, and raises on races and other faults that a GPU shows only sometimes."""
