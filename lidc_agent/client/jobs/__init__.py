"""Submits one job, and reads its status and its log."""
