"""Who holds how much of this cluster, and who gets its free room next."""
