"""Optimizations that compute in fewer bits."""
