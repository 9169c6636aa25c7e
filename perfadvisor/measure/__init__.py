"""Runs benchmarks and numerics checks on workers, and turns their results into verdicts."""
