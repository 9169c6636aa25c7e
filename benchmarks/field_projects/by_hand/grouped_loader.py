"""Accelerate's example by hand: batches of similar length, so less padding."""

from typing import Any

from shared import run_script
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import LengthGroupedSampler

make_loader = DataLoader.__init__


def grouped(self: DataLoader, dataset: Any, **options: Any) -> None:
    if options.pop("shuffle", False):
        lengths = [len(tokens) for tokens in dataset[:]["input_ids"]]
        options["sampler"] = LengthGroupedSampler(options["batch_size"], lengths=lengths)
    make_loader(self, dataset, **options)


DataLoader.__init__ = grouped
run_script()
