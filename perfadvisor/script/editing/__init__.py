"""Turns recommended optimizations into edits and options, and confirms that they do the same."""
