"""The Slurm backend: batch jobs, from an ordinary account on a login node."""
