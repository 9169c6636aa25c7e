"""The built-in advice rules: one file each, on the public API alone, and without torch."""
