"""Decides whether a job and a cluster accept each other, and which cluster is best. Also reads policies and usage."""
