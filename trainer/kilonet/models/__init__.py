"""Model definitions, and the lookup from what a user names (a model, a recipe or a file) to its layers."""
