"""What is done to a data set before training: fetching, checking and packing it."""
