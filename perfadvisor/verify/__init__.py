"""Runs the baseline and a candidate from start to end, and compares their loss curves."""
