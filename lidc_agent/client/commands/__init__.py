"""`lidc exec`: turns a command, as its user would type it in her folder, into jobs of the app `command`."""
