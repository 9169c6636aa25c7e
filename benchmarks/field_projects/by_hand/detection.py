"""Ultralytics by hand: images kept in memory, channels-last, fused AdamW, and bf16 if it pays."""

import torch
from shared import has_bf16, run_script, set_defaults
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionTrainer

get_model = DetectionTrainer.get_model


def channels_last_model(*arguments: object, **options: object) -> torch.nn.Module:
    return get_model(*arguments, **options).to(memory_format=torch.channels_last)


DetectionTrainer.get_model = channels_last_model
set_defaults(torch.optim.AdamW, "__init__", fused=True)
set_defaults(YOLO, "train", cache="ram", amp="bf16" if has_bf16() else False)
run_script()
