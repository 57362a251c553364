"""Who is near whom, from round-trip times. Pure code: no I/O but reading a matrix, and no clock."""
