"""An agent's or a user's folder: what is where, and the settings in lidc.toml."""
