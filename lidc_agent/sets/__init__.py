"""Finding a set of clusters by its size, its aggregates and the distances in it. No I/O."""
