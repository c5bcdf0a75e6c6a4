"""Evaluation: the metrics of a validation split, and the prediction for each of its images."""
