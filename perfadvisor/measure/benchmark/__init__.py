"""A/B benchmarks of a candidate against a baseline, in one process or in fresh pairs of them."""
