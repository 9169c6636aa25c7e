"""Lightning's `Trainer`, as `lightning` and as `pytorch_lightning`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import FrameType
from typing import Any

from perfadvisor import FrameworkRun, Integration, enclosing, hookimpl, is_instance

_PACKAGES = ("lightning", "pytorch_lightning")
_OPTIONS = {
    "amp": {"precision": '"bf16-mixed"'},
    "amp=fp16": {"precision": '"16-mixed"'},
    "bf16": {"precision": '"bf16-mixed"'},
    "cudnn_benchmark": {"benchmark": "True"},
    "anomaly_off": {"detect_anomaly": "False"},
    "ddp_no_unused": {"strategy": '"ddp"'},
}


def _steps_in_an_epoch(trainer: Any) -> int | None:
    batches = trainer.num_training_batches
    return (
        math.ceil(int(batches) / int(trainer.accumulate_grad_batches))
        if batches < math.inf
        else None
    )


def _steps_left(trainer: Any) -> int | None:
    if not trainer.lightning_module.automatic_optimization:  # then a batch need not be a step
        return None
    schedules = (
        type(each).__name__ == "GradientAccumulationScheduler" for each in trainer.callbacks
    )
    if any(schedules) or not 0 < (steps := trainer.estimated_stepping_batches) < math.inf:
        return None
    return int(steps - trainer.global_step)


def _validates_every(trainer: Any, epoch: int | None) -> int | None:
    if not trainer.enable_validation:
        return 0
    batches, epochs = trainer.val_check_batch, trainer.check_val_every_n_epoch
    if batches is not None and batches < trainer.num_training_batches:
        return max(1, round(batches / trainer.accumulate_grad_batches))
    return epoch * epochs if epoch and epochs and batches is not None else None


def _saves_every(trainer: Any, epoch: int | None, validation: int | None) -> int | None:
    periods = []
    for each in trainer.checkpoint_callbacks:
        if steps := getattr(each, "_every_n_train_steps", 0):
            periods.append(steps)
        elif epoch and (epochs := getattr(each, "every_n_epochs", 0)):
            periods.append(validation if validation and epochs == 1 else epoch * epochs)
        else:
            return None
    return min(periods, default=0)


def _may_stop_early(trainer: Any, steps: int | None, validation: int | None) -> bool:
    if any(is_instance(each, "Timer", *_PACKAGES) for each in trainer.callbacks):
        return True
    period = validation or _steps_in_an_epoch(trainer)
    checks = steps / period if steps and period else math.inf
    # The first check sets the best score, so `patience` more must come before the last one.
    return any(
        each.patience + 1 < checks or each.stopping_threshold is not None
        for each in trainer.early_stopping_callbacks
    )


class Lightning(Integration):
    name, title = "lightning", "Lightning"
    packages = _PACKAGES
    option_calls = {
        "lightning.pytorch.trainer.trainer": "Trainer.__init__",
        "pytorch_lightning.trainer.trainer": "Trainer.__init__",
    }

    def find_run(self, frames: Sequence[FrameType]) -> FrameworkRun | None:
        if (trainer := enclosing(frames, "Trainer", *_PACKAGES)) is None:
            return None
        epoch, steps = _steps_in_an_epoch(trainer), _steps_left(trainer)
        validation = _validates_every(trainer, epoch)
        return FrameworkRun(
            model=trainer.lightning_module,
            total_steps=steps,
            may_stop_early=_may_stop_early(trainer, steps, validation),
            validates_every=validation,
            saves_every=_saves_every(trainer, epoch, validation),
            configured=trainer,
            options=_OPTIONS,
        )

    def is_trainer(self, thing: Any) -> bool:
        return is_instance(thing, "Trainer", *_PACKAGES)


@hookimpl
def perfadvisor_integration() -> Integration:
    return Lightning()
