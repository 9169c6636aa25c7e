"""Handles a user's script: stages the probe, protects the user's files, and edits the source."""
