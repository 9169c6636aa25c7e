"""Turns traces into timelines, then figures, then findings. Nothing here imports torch."""
