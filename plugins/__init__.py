"""The built-in optimizations: one file each, on the public API alone."""
