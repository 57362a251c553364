"""The agent as a runner: it reserves room, accepts grants, and runs attempts. Start with `lifecycle`."""
