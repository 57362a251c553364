"""End-to-end exchanges over NDN, signed and sealed: calls, transfers, and the link handshake."""
