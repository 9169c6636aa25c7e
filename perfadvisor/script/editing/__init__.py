"""From the recommended optimizations to edits and options that have been shown to do the same."""
