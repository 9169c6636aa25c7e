"""Optimizations that compile the model, or replay it as a CUDA graph."""
