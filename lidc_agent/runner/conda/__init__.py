"""Builds the conda environments that jobs bring, and keeps them for later jobs."""
