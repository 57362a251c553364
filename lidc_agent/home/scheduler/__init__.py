"""Decides which cluster runs each waiting job. `decide` has the rules, and `driver` does the I/O."""
