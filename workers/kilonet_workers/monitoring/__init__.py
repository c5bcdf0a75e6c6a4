"""Watching a run: the training loop's callbacks, `kilonet status` and `kilonet report`."""

# The logger of the lines that train.log also gets. The command line shows them on standard output.
TRAINING_LOGGER = "kilonet_workers.training"
