"""The learning rate, as a pure function of the step and the validation losses so far."""

import math
from collections.abc import Sequence

import numpy as np

from perfadvisor.results.training import Epoch
from perfadvisor.workload.config import Config

#: A loss must be better by this share to count, as in torch's ReduceLROnPlateau.
_BETTER_BY = 1e-4


def _cuts(config: Config, history: Sequence[Epoch]) -> int:
    best, waited, cuts = math.inf, 0, 0
    for each in history[config.lr_warmup_epochs :]:
        if each.epoch % config.valid_every:
            continue
        if each.valid_loss is not None and each.valid_loss < best * (1 - _BETTER_BY):
            best, waited = each.valid_loss, 0
        elif (waited := waited + config.valid_every) > config.plateau_patience:
            waited, cuts = 0, cuts + 1
    return cuts


def learning_rate(config: Config, epochs_done: float, history: Sequence[Epoch]) -> float:
    """`epochs_done` counts the steps of the current epoch as a fraction."""
    share = min(1.0, (int(epochs_done) + 1) / max(1, config.lr_warmup_epochs))
    if config.schedule == "piecewise":
        epochs, shares = zip(*config.lr_milestones, strict=True)
        share *= float(np.interp(epochs_done, epochs, shares))
    elif config.schedule == "plateau":
        share *= config.plateau_factor ** _cuts(config, history)
    return config.lr * share
