"""Runs real agents on virtual time, with links in memory. A run is determined by its seed."""
