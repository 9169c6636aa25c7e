"""A profiling and optimization advisor for PyTorch training. Importing it does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

from perfadvisor.api import advise, apply, ladder, profile
from perfadvisor.errors import Failure
from perfadvisor.findings import Finding, Profile, Where
from perfadvisor.hooks import Edit, Optimization, Training, hookimpl

if TYPE_CHECKING:
    from perfadvisor.report.displayed import AdviseResult, LadderResult

__version__ = "0.1.0"
__all__ = [
    "AdviseResult",
    "Edit",
    "Failure",
    "Finding",
    "LadderResult",
    "Optimization",
    "Profile",
    "Training",
    "Where",
    "advise",
    "apply",
    "hookimpl",
    "ladder",
    "profile",
]


def __getattr__(name: str) -> Any:
    """The results need pydantic, which the environment of a measured script may lack."""
    if name not in ("AdviseResult", "LadderResult"):
        raise AttributeError(f"module 'perfadvisor' has no attribute {name!r}")
    return getattr(importlib.import_module("perfadvisor.report.displayed"), name)
