"""The static graph: tensors and ops, and the passes that fuse them, differentiate them and plan their memory."""
