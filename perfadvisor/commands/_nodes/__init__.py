"""Coordinates a command that is started on each of several nodes."""
