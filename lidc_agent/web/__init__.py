"""HTTP: the API, the dashboard, the probes and the metrics. Loaded at the first connection."""
