"""Where a script is in its training step, as far as the probe has seen."""

from __future__ import annotations

import enum


class Stage(enum.Enum):
    """A step normally goes from BETWEEN_STEPS to BEGUN, to FORWARD_DONE, and back to the first."""

    BETWEEN_STEPS = enum.auto()
    #: It has loaded a batch or cleared its gradients, but has not called a model yet.
    BEGUN = enum.auto()
    #: Until the step ends, nothing that the script does counts as validation or saving.
    FORWARD_DONE = enum.auto()
    #: After `backward` in a script with no optimizer, which updates its weights by hand. The step
    #: ends when the next one begins.
    MANUAL_UPDATE = enum.auto()


class Running(enum.Enum):
    """Who is running. The probe handles a torch call only if the script itself makes it."""

    SCRIPT = enum.auto()
    #: Inside a call that the probe is handling, or in the probe's or a plugin's own code.
    PROBE = enum.auto()
    #: Inside a model's forward pass, whose layers the numerics check watches for autocast.
    MODEL = enum.auto()
    #: The probe has left, and every patch that remains goes straight to torch.
    DETACHED = enum.auto()
