"""Collects the settings of a training that the numerics check compares."""

from __future__ import annotations

import collections
from typing import Any

import torch

from perfadvisor.hooks import Training
from perfadvisor.protocol import BATCHES_SETTING, WEIGHTS_SETTING
from perfadvisor.worker import tensors
from perfadvisor.worker.devices import device_of
from perfadvisor.worker.torch_compat import Dropout, fsdp_param_groups

_HYPERPARAMETERS = ("lr", "momentum", "dampening", "nesterov", "weight_decay", "betas", "eps")


def decisive_settings(training: Training) -> dict[str, Any]:
    """Return the settings that affect later steps, even if the checked steps do not show them."""
    settings: dict[str, Any] = {}
    groups = [group for optimizer in training.optimizers for group in optimizer.param_groups]
    for name in _HYPERPARAMETERS:
        # Count per weight tensor, so that splitting the parameter groups hides no change.
        counts: collections.Counter[str] = collections.Counter()
        for group in groups:
            if (value := group.get(name)) is not None:
                values = value if isinstance(value, (tuple, list)) else [value]
                counts[" ".join(f"{float(v or 0):.5g}" for v in values)] += len(group["params"])
        shares = [f"{value} for {count} tensors" for value, count in sorted(counts.items())]
        if counts:
            settings[name] = " and ".join(shares if len(counts) > 1 else counts)
    layers = [layer for model in training.models for layer in model.modules()]
    rates = [layer.p for layer in layers if isinstance(layer, Dropout) and layer.training]
    settings["the sum of the dropout rates"] = f"{sum(rates):.5g}"
    settings[WEIGHTS_SETTING] = sum(weight.numel() for _, weight in tensors.weights(training))
    lengths = [loader_length(loader) for loader in training.loaders]
    settings[BATCHES_SETTING] = sum(length or 0 for length in lengths)
    return settings


def precision(training: Training) -> str:
    dtypes = {
        training.autocast_dtype,
        *(weight.dtype for _, weight in tensors.weights(training)),
        *(weight.dtype for weight in training.masters),
        *(
            group.mp_policy.param_dtype
            for model in training.models
            for group in fsdp_param_groups(model.modules())
        ),
    }
    if torch.bfloat16 in dtypes:
        return "bf16"
    if torch.float16 in dtypes:
        return "fp16"
    if device_of(training.device).capability() >= (8, 0):  # older GPUs have no TF32
        convolves = any(weight.dim() > 2 for _, weight in tensors.weights(training))
        if _may_use_tf32(convolves):
            return "tf32"
    return "fp32"


def _may_use_tf32(convolves: bool) -> bool:
    backends: Any = torch.backends
    try:
        return bool(backends.cuda.matmul.allow_tf32 or (convolves and backends.cudnn.allow_tf32))
    except RuntimeError:  # these flags cannot be read once `fp32_precision` has been set
        settings = [backends.cuda.matmul, *([backends.cudnn.conv] if convolves else [])]
        return any(setting.fp32_precision == "tf32" for setting in settings)


def batch_size_of(loader: Any) -> int | None:
    """Return a DataLoader's batch size, also if its batch sampler holds it. None if it has none."""
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return size if type(size) is int else None


def loader_length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None
