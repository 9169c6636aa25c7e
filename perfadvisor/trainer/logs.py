"""Writes the metrics file and TensorBoard's events after each epoch, on the first rank."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from perfadvisor.files import write_atomically
from perfadvisor.results.training import Epoch
from perfadvisor.worker import tensors
from perfadvisor.workload.trainer import Trainer

_TAGS = {
    "loss/train": "train_loss",
    "loss/valid": "valid_loss",
    "acc1/train": "train_top1",
    "acc1/valid": "valid_top1",
    "learning_rate": "lr",
}


class Logs:
    def __init__(self, folder: Path, trainer: Trainer, history: Sequence[Epoch]) -> None:
        self._folder, self._trainer = folder, trainer
        self._writer = None
        if trainer.config.log_to_tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # purge_step hides what a killed run logged after its last checkpoint.
            self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=len(history) + 1)
        self._write_metrics(history)

    def _write_metrics(self, history: Sequence[Epoch]) -> None:
        text = io.StringIO()
        rows = csv.DictWriter(text, list(Epoch.model_fields), lineterminator="\n")
        rows.writeheader()
        rows.writerows(epoch.model_dump() for epoch in history)
        write_atomically(self._folder / "metrics.csv", text.getvalue())

    def epoch_ended(self, history: Sequence[Epoch]) -> None:
        self._write_metrics(history)
        if self._writer is None:
            return
        last = history[-1]
        for tag, key in _TAGS.items():
            if (value := getattr(last, key)) is not None:
                self._writer.add_scalar(tag, value, last.epoch)
        if self._trainer.config.histograms:
            for name, weight in tensors.weights(self._trainer.stack.training):
                for kind, values in (("weights", weight), ("gradients", weight.grad)):
                    if values is not None and values.isfinite().all():
                        self._writer.add_histogram(f"{kind}/{name}", values.float(), last.epoch)
        self._writer.flush()
