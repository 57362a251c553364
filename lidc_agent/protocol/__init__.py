"""Names and messages: all that the parties to a job have in common. See docs/protocol.md."""
