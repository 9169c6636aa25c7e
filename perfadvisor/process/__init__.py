"""Starts, keeps and ends worker processes, and gives them scratch space."""
