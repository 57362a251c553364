"""Whether a job and a cluster accept each other, and which cluster is best. No I/O but reading policies."""
