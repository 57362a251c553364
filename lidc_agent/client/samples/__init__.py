"""Turns file patterns into samples, and decides which files are the two reads (mates) of a pair."""
