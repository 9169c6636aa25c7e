"""A profiling and optimization advisor for PyTorch training. Importing it does not import torch."""

from perfadvisor.findings import Finding, Profile
from perfadvisor.hooks import Edit, Optimization, Training, hookimpl

__version__ = "0.1.0"
__all__ = ["Edit", "Finding", "Optimization", "Profile", "Training", "hookimpl"]
