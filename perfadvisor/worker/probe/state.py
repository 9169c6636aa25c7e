"""Where a script is in its training step, as far as the probe has seen."""

from __future__ import annotations

import enum


class Stage(enum.Enum):
    """A step normally goes from BETWEEN_STEPS to BEGUN to FORWARD_DONE, and then starts over."""

    BETWEEN_STEPS = enum.auto()
    #: The script has loaded a batch or cleared its gradients, but has not called a model yet.
    BEGUN = enum.auto()
    #: Until the step ends, nothing that the script does counts as validation or saving.
    FORWARD_DONE = enum.auto()
    #: After `backward` in a script with no optimizer, which updates its weights by hand. The step
    #: ends when the next one begins.
    MANUAL_UPDATE = enum.auto()


class Running(enum.Enum):
    """Whose code is running. The probe handles a torch call only if the script itself makes it."""

    SCRIPT = enum.auto()
    #: Inside a call that the probe is handling, or in the probe's or a plugin's own code.
    PROBE = enum.auto()
    #: Inside a model's forward pass, where the numerics check looks for autocast in the layers.
    MODEL = enum.auto()
    #: The probe has detached, and every remaining patch calls straight through to torch.
    DETACHED = enum.auto()
