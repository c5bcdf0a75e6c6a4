"""Evaluation: a run's validation, and the commands that run a stored model, which are eval, predict and embed."""
