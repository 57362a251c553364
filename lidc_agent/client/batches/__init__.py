"""Plans and runs a batch: many jobs under one id, one for each sample that `--each` names."""
