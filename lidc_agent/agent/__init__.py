"""A whole agent: setting its folder up, its admin's commands, and wiring, start-up and shutdown."""
