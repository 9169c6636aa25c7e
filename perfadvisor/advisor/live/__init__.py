"""Advice on a running training: its lines, its loader and its whole run."""
