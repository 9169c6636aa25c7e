"""Everything that a worker asks of its device: synchronising, events, memory and capability."""

from __future__ import annotations

import functools

import torch

from perfadvisor.worker.devices.cuda import CudaDevice
from perfadvisor.worker.devices.host import Device

#: The class for each type of torch device. Tests put a simulated GPU in the CPU's place.
CLASSES: dict[str, type[Device]] = {"cpu": Device, "cuda": CudaDevice}


@functools.cache
def device_of(place: torch.device) -> Device:
    """Return the interface for this torch device."""
    return CLASSES.get(place.type, Device)(place)
