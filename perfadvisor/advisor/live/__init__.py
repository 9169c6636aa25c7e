"""Profiles a running training: its source lines, its loader, and the work between steps."""
