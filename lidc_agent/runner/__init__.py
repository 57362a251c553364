"""The agent as a runner: it reserves room, decides on grants, and sees attempts through."""
