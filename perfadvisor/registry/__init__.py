"""Finds the plugins, reads their metadata, and puts the requested ones in order."""
