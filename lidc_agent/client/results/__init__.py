"""Fetches results into the folder that `--out` names, without destroying the files that the user has there."""
