"""Reads the loops around a training step, to learn how long the run is and what feeds it."""
