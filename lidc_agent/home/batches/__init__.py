"""Batches: one job for each sample of a sheet or pattern, under one id."""
