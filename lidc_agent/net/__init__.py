"""NDN packets, faces and the forwarder. Nothing here knows of jobs or of trust."""
