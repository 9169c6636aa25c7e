"""The work behind each command: set up, show progress, save, print."""
