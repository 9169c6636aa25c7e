"""One file a command: set up, call, save, print."""
