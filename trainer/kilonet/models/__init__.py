"""The shipped models, one file for each family, and the lookup from what a user names to a recipe and its model."""
