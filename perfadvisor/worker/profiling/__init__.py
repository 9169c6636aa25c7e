"""Collects what `advise` needs from inside a training, beyond the profiler's trace."""
