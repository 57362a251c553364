"""Keys, certificates and invitations: who signed something, and whether that key may sign it."""
