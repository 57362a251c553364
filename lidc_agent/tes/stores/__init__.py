"""The places that a task's URLs may name. Their calls block, so run them in a thread."""
