"""What `kilonet slurm` does: it checks a job on the login node, sizes its allocation, and writes its batch script."""
