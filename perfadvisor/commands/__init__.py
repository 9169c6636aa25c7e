"""The commands, one per file. Each sets up its work, runs it, and saves and prints the result."""
