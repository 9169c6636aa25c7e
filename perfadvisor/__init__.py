"""A profiling and optimization advisor for PyTorch training. Importing it does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

from perfadvisor.api import advise, apply, ladder, profile
from perfadvisor.errors import Failure
from perfadvisor.findings import Finding, Profile, Where
from perfadvisor.hooks import Edit, Optimization, Training, hookimpl
from perfadvisor.integration import (
    FrameworkRun,
    Integration,
    enclosing,
    integrations,
    integrations_in_use,
    is_instance,
    model_switches,
)
from perfadvisor.patching import turn_off
from perfadvisor.protocol import Option

if TYPE_CHECKING:
    from perfadvisor.report.displayed import AdviseResult, LadderResult

__version__ = "0.1.0"
__all__ = [
    "AdviseResult",
    "Edit",
    "Failure",
    "Finding",
    "FrameworkRun",
    "Integration",
    "LadderResult",
    "Optimization",
    "Option",
    "Profile",
    "Training",
    "Where",
    "advise",
    "apply",
    "enclosing",
    "hookimpl",
    "integrations",
    "integrations_in_use",
    "is_instance",
    "ladder",
    "model_switches",
    "profile",
    "turn_off",
]


def __getattr__(name: str) -> Any:
    """Import the result classes lazily, since a script's environment may lack pydantic."""
    if name not in ("AdviseResult", "LadderResult"):
        raise AttributeError(f"module 'perfadvisor' has no attribute {name!r}")
    return getattr(importlib.import_module("perfadvisor.report.displayed"), name)
