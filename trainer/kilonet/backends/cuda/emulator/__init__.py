"""Runs the unchanged `.cu` files on the host, and refuses what a GPU would get wrong only sometimes."""
