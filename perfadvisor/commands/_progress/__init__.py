"""Progress output, shown while a command runs."""
