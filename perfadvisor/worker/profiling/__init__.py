"""What `advise` learns inside a training, beyond a profiler's trace."""
