"""What starts programs: the interface that a runner uses, and its implementations."""
