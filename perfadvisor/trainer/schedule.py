"""The learning rate, as a pure function of the step and the validation losses so far."""

import math
from collections.abc import Sequence

import numpy as np

from perfadvisor.results.training import Epoch
from perfadvisor.workload.config import Config

#: A loss must be better by this share to count, as in torch's ReduceLROnPlateau.
_BETTER_BY = 1e-4


def _cuts(config: Config, history: Sequence[Epoch]) -> int:
    """Return how often the plateau schedule has cut the learning rate so far."""
    best, waited, cuts = math.inf, 0, 0
    for record in history[config.lr_warmup_epochs :]:
        if record.epoch % config.valid_every:
            continue
        if record.valid_loss is not None and record.valid_loss < best * (1 - _BETTER_BY):
            best, waited = record.valid_loss, 0
        elif (waited := waited + config.valid_every) > config.plateau_patience:
            waited, cuts = 0, cuts + 1
    return cuts


def learning_rate(config: Config, epochs_done: float, history: Sequence[Epoch]) -> float:
    """Return the rate after `epochs_done`, which counts the current epoch as a fraction."""
    share = min(1.0, (int(epochs_done) + 1) / max(1, config.lr_warmup_epochs))
    if config.schedule == "piecewise":
        epochs, shares = zip(*config.lr_milestones, strict=True)
        share *= float(np.interp(epochs_done, epochs, shares))
    elif config.schedule == "plateau":
        share *= config.plateau_factor ** _cuts(config, history)
    return config.lr * share
