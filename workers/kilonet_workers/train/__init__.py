"""Training: setting a run up, the loop, the dry run and replaying a step."""
