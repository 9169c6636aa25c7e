"""Optimizations that run a layer with a faster kernel or memory layout."""
