"""Finding a data set, dealing its samples to the ranks, and loading them."""
