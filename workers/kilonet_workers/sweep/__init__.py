"""Sweeps: a grid of runs in one folder, which `kilonet sweep` trains in turn and `kilonet slurm` as a job array."""
