"""The built-in optimizations. Each has its own file, and uses only the public API."""
