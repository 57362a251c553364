"""The user's side: a session with an agent, and the Python client on top of it."""
