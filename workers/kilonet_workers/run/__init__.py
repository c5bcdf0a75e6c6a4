"""The run directory: reading it, writing it, and choosing what a job starts from. See docs/formats.md."""
