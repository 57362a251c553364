"""The running agent: its wiring, start and stop, and the reloading of its apps and policies."""
