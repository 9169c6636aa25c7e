"""The worker's half of the numerics check."""
