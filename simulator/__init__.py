"""Real agents on virtual time, with links in memory. A run follows from its seed."""
