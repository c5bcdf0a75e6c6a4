"""Files that hold models: checkpoints, exports and pretrained weights, and the run directories that they are in."""
