"""Ultralytics by hand: images kept in memory, channels-last, fused AdamW, and bf16 if it pays."""

import torch
from shared import has_bf16, run_script, set_defaults
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.nn.tasks import DetectionModel

get_model, forward = DetectionTrainer.get_model, DetectionModel.forward


def channels_last_model(*arguments: object, **options: object) -> torch.nn.Module:
    return get_model(*arguments, **options).to(memory_format=torch.channels_last)


def mixed_precision(model: DetectionModel, *arguments: object, **options: object) -> object:
    """The trainer's own option is for GPUs alone."""
    with torch.autocast("cpu", torch.bfloat16, enabled=model.training and has_bf16()):
        return forward(model, *arguments, **options)


DetectionModel.forward = mixed_precision
DetectionTrainer.get_model = channels_last_model
set_defaults(torch.optim.AdamW, "__init__", fused=True)
set_defaults(YOLO, "train", cache="ram")
run_script()
