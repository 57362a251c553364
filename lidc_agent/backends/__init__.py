"""Backends start programs: on this machine, under Slurm, or in Kubernetes. `interface` says what each must do."""
