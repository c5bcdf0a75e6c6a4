"""Darknet's .cfg files: their syntax, their layers, and [net] as a recipe."""
