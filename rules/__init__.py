"""The built-in advice rules. Each has its own file, and uses only the public API and no torch."""
