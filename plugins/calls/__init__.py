"""Optimizations that change how a model is called: in parts, without gradients, or not at all."""
