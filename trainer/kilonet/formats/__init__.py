"""Files that hold models: checkpoints, exports, and the run directories they lie in."""
