"""The static graph: tensors and ops, and the passes that fuse them, differentiate them and place them in memory."""
