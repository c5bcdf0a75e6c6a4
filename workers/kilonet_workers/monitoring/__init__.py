"""Watching a run: what it notes for the report, TensorBoard, its status, and the report itself."""
