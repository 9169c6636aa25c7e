"""Starts, supervises and ends worker processes, and gives them scratch space."""
