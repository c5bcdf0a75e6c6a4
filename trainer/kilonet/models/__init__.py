"""From what a user names (a model, a recipe, a file) to layers."""
