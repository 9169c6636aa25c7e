"""ResNet-50 as one would tune it by hand: AMP, channels_last and plain torch.compile."""

import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from perfadvisor.workload.config import Config
from perfadvisor.workload.data import AugmentedImages
from perfadvisor.workload.models import resnet50


def main(arrays: str) -> None:
    torch.backends.cudnn.benchmark = True
    images = AugmentedImages(Path(arrays), Config())
    draws = [(index, index) for index in torch.randperm(len(images)).tolist()]
    loader = DataLoader(images, 256, sampler=draws, num_workers=6, pin_memory=True, drop_last=True)
    model = torch.compile(resnet50(100).to("cuda", memory_format=torch.channels_last))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.14, momentum=0.9, weight_decay=5e-4)
    scaler = torch.amp.GradScaler()
    for _ in range(10_000):
        for inputs, labels in loader:
            inputs = inputs.to("cuda", memory_format=torch.channels_last, non_blocking=True)
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                outputs = model(inputs)
                loss = torch.nn.functional.cross_entropy(outputs, labels.cuda(non_blocking=True))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()


if __name__ == "__main__":
    main(sys.argv[1])
