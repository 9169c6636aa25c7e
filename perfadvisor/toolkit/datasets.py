"""Helpers that inspect a data set: its state, its samples' sizes, and whether workers suit it."""

from perfadvisor.worker.recognition.datasets import (
    first_change,
    global_names,
    holders_of,
    is_array,
    open_handle,
    state_of,
    watch,
)
from perfadvisor.worker.recognition.sample_trials import (
    in_a_fork,
    max_batch_growth,
    reads_every_sample,
    reads_randomly,
    why_workers_would_harm,
)

__all__ = [
    "first_change",
    "global_names",
    "holders_of",
    "in_a_fork",
    "is_array",
    "max_batch_growth",
    "open_handle",
    "reads_every_sample",
    "reads_randomly",
    "state_of",
    "watch",
    "why_workers_would_harm",
]
