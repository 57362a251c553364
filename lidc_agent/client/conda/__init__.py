"""Turns the packages that a user names into a locked conda environment in the lake."""
