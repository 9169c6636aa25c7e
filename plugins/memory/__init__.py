"""Optimizations that trade memory for time, or time for memory."""
