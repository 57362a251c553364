"""The catalog: what an owner offers to run, and what a request for it must look like."""
