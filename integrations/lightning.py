"""The integration for Lightning's `Trainer`, imported from `lightning` or `pytorch_lightning`."""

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
    # With manual optimization, a batch may take any number of optimizer steps.
    if not trainer.lightning_module.automatic_optimization:
        return None
    varies_accumulation = (
        type(callback).__name__ == "GradientAccumulationScheduler" for callback in trainer.callbacks
    )
    if any(varies_accumulation) or not 0 < (steps := trainer.estimated_stepping_batches) < math.inf:
        return None
    return int(steps - trainer.global_step)


def _validates_every(trainer: Any, epoch_steps: int | None) -> int | None:
    if not trainer.enable_validation:
        return 0
    batches, epochs = trainer.val_check_batch, trainer.check_val_every_n_epoch
    if batches is not None and batches < trainer.num_training_batches:
        return max(1, round(batches / trainer.accumulate_grad_batches))
    return epoch_steps * epochs if epoch_steps and epochs and batches is not None else None


def _saves_every(
    trainer: Any, epoch_steps: int | None, validation_period: int | None
) -> int | None:
    periods = []
    for callback in trainer.checkpoint_callbacks:
        if steps := getattr(callback, "_every_n_train_steps", 0):
            periods.append(steps)
        elif epoch_steps and (epochs := getattr(callback, "every_n_epochs", 0)):
            periods.append(
                validation_period if validation_period and epochs == 1 else epoch_steps * epochs
            )
        else:
            return None
    return min(periods, default=0)


def _may_stop_early(trainer: Any, steps: int | None, validation_period: int | None) -> bool:
    if any(is_instance(callback, "Timer", *_PACKAGES) for callback in trainer.callbacks):
        return True
    period = validation_period or _steps_in_an_epoch(trainer)
    checks = steps / period if steps and period else math.inf
    # The first check only sets the best score. Stopping early then takes `patience` more checks,
    # all before the last one.
    return any(
        callback.patience + 1 < checks or callback.stopping_threshold is not None
        for callback in trainer.early_stopping_callbacks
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
        epoch_steps, steps = _steps_in_an_epoch(trainer), _steps_left(trainer)
        validation_period = _validates_every(trainer, epoch_steps)
        return FrameworkRun(
            model=trainer.lightning_module,
            total_steps=steps,
            may_stop_early=_may_stop_early(trainer, steps, validation_period),
            validates_every=validation_period,
            saves_every=_saves_every(trainer, epoch_steps, validation_period),
            configured=trainer,
            options=_OPTIONS,
        )

    def is_trainer(self, thing: Any) -> bool:
        return is_instance(thing, "Trainer", *_PACKAGES)


@hookimpl
def perfadvisor_integration() -> Integration:
    return Lightning()
