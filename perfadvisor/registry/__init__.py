"""Finds the plugins, reads their cards, and puts those that were asked for in order."""
