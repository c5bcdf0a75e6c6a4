"""A run directory as a job writes it. docs/formats.md describes the files."""
