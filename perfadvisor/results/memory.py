"""The memory figures of `advise`."""

from pydantic import BaseModel

from perfadvisor.findings import Where


class MemoryLine(BaseModel):
    """The tensors of one kind that one line created, and that are alive at the peak."""

    #: `weights`, `gradients`, `optimizer`, `activations` or `other`.
    kind: str
    where: Where | None
    bytes: int
    count: int
    #: The shape and type of the largest. It is empty on a GPU.
    largest: str = ""


class MemoryGrowth(BaseModel):
    #: The line that keeps the tensors.
    where: Where | None
    bytes_per_step: int
    #: Whether they are kept with their autograd graphs.
    has_graphs: bool
    #: Whether they are released at the end of each epoch.
    ends_with_epoch: bool
    #: The step at which the memory would be full, if the growth lasted that long.
    runs_out_at_step: int
    #: The steps for which it lasts: the run's or an epoch's. Null if that is unknown.
    lasts_steps: int | None = None


class Memory(BaseModel):
    """One rank's memory on the training device, in bytes."""

    #: These five are the parts of `seen_peak_bytes`.
    weights: int
    gradients: int
    optimizer: int
    activations: int | None
    #: Data, the interpreter, libraries, and what the allocator holds back.
    rest: int | None = None
    #: The whole run's peak: the resident memory on a CPU, or the allocations on a GPU. It includes
    #: growth up to the run's end. It is null, as is all below, for `perfadvisor.profile()`.
    peak_bytes: int | None = None
    #: The peak that was measured, without any growth still to come.
    seen_peak_bytes: int | None = None
    #: The most that this rank could have.
    limit_bytes: int | None = None
    #: On a GPU, what torch's allocator reserved beyond the peak.
    reserved_unused_bytes: int | None = None
    #: On a CPU, the memory of the loader's workers, which `peak_bytes` leaves out.
    loader_worker_bytes: int | None = None
    #: When the peak comes: `start-up`, `training`, `validation` or `saving`; its phase and line.
    activity: str | None = None
    phase: str | None = None
    where: Where | None = None
    lines: list[MemoryLine] = []
    #: The most bytes of tensors in each activity that was seen.
    tensor_bytes: dict[str, int] = {}
    #: The phase and the bytes of tensors, at points through one step.
    step_curve: list[tuple[str, int]] = []
    growth: MemoryGrowth | None = None
    validates_with_gradients: Where | None = None
    #: If the script ran out of memory, the size of the allocation that failed.
    asked_bytes: int | None = None
