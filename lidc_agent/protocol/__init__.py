"""The names and messages that users, homes and runners share. See docs/protocol.md."""
