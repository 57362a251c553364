"""The agent as a job's home: it keeps the record, and decides where the job runs."""
