"""Recipes: their keys, and reading them from YAML and the command line."""
