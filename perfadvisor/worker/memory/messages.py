"""The request to follow a training's memory, and the report on it."""

from __future__ import annotations

from dataclasses import field

from perfadvisor.protocol import Message, Request
from perfadvisor.worker.profiling.messages import Frame

#: Each rank keeps its latest `MemoryReport` in such a file, which outlasts a kill.
REPORT_FILES = "memory-*"
START_UP, TRAINING = "start-up", "training"


class FollowMemory(Request[bool]):
    """Take some steps, end some epochs early to reach validation and saving, and write a report."""

    #: The time for steps, and again for epochs' ends. The first epoch's end is always awaited.
    seconds: float
    #: The most time for further steps, while the host's heap is still growing.
    settling_seconds: float = 0.0


class LiveTensors(Message):
    """The tensors of one kind that one line created."""

    #: "weights", "gradients", "optimizer", "activations" or "other".
    kind: str
    frame: Frame | None
    bytes: int = 0
    count: int = 0
    #: The shape and type of the largest, if known.
    largest: str = ""


class SeenGrowth(Message):
    """Memory that each step adds, and that a container or a growing graph keeps."""

    frame: Frame | None
    bytes_per_step: float
    has_graphs: bool
    #: Whether the script lets go of it at the end of an epoch.
    ends_with_epoch: bool


class MemoryReport(Message):
    is_gpu: bool = False
    #: The system's own figure: the resident memory, or the allocations on a GPU.
    peak_bytes: int = 0
    #: The most that this rank could have.
    limit_bytes: int = 0
    reserved_bytes: int | None = None
    loader_worker_bytes: int = 0
    #: What CUDA graphs hold for themselves. The allocator counts it as free.
    pooled_bytes: int = 0
    #: When the peak came: START_UP, TRAINING, "validation" or "saving", the phase, and the line.
    activity: str = START_UP
    phase: str = ""
    frame: Frame | None = None
    tensors: list[LiveTensors] = field(default_factory=list)
    #: For each activity that was seen, the most bytes of tensors in it.
    tensor_bytes: dict[str, int] = field(default_factory=dict)
    #: The phase and the bytes of tensors, at points through one step.
    step_curve: list[tuple[str, int]] = field(default_factory=list)
    steps: int = 0
    #: The mean time of the steps in which no tensor was followed.
    step_seconds: float | None = None
    batch_size: int | None = None
    #: False if a batch may be larger than the largest that was tried.
    tried_largest_batch: bool = True
    has_validated: bool = False
    growth: SeenGrowth | None = None
    #: The line at which validation calls the model with gradients on.
    validates_with_gradients: Frame | None = None
    #: The size of the allocation that failed.
    asked_bytes: int | None = None
