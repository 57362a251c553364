"""Keeps jobs safe when their home is lost: a standby holds copies, and a successor takes them over."""
