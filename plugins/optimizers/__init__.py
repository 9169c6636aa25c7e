"""Optimizations of the weight update, and of clearing the gradients."""
