"""Optimizations of data loading and batching."""
