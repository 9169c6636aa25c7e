"""The requests that `advise` sends to a worker, and the worker's replies."""

from __future__ import annotations

from dataclasses import field

from perfadvisor.protocol import Lap, Message, Request, Site

#: While the first file exists in a worker's folder, each loader process traces its lines into a
#: file that matches the second name.
LOADER_WANTED_FILE, LOADER_FILES = "follow-the-loader", "loader-*"
#: Holds a `Sample` that says where a long delay between steps is spent, and how long it is so far.
OVERDUE_FILE = "overdue"
#: A range in the trace that serves to align the profiler's clock with the line tracer's.
CLOCK_RANGE = "perfadvisor clock"
#: The `module_class` of the node at which a loader begins to make a batch.
FETCHING = "fetching"


class Frame(Message):
    file: str
    line: int
    function: str
    #: Whether it is the user's code, and not a library's.
    is_own: bool


class Node(Message):
    """A node of the call tree: a line, a module or, if it is neither, a checkpointed region."""

    parent: int
    frame: Frame | None = None
    module: str = ""
    module_class: str = ""
    runs: int = 0
    #: The number of tracer calls here, from which the tracing overhead is estimated.
    events: int = 0
    #: This is only measured in a loader's process.
    seconds: float = 0.0


class Lines(Message):
    #: The first node is the root.
    nodes: list[Node]
    trace_file: str
    #: The file holds pairs of doubles: a time, and the node that ran from then on.
    visits_file: str
    #: The line tracer's time inside each `CLOCK_RANGE`.
    clock_times: list[float]


class LoaderLines(Message):
    nodes: list[Node]
    batches: int
    #: The median time of a batch without tracing.
    plain_seconds: float | None


class Sample(Message):
    """A place where the sampler found the script, outside the phases of a step."""

    lap: int
    #: The reason why the clock was paused, or "".
    pause_kind: str
    stack: list[Frame]
    #: Whether the script was inside a module or a loader.
    in_torch: bool
    seconds: float


class Padding(Message):
    """Token counts, summed over the inputs of several forward passes."""

    source: str = ""
    tokens: int = 0
    real: int = 0
    #: The tokens that remain without the columns that are padding in every row.
    trimmed: int = 0
    #: Like `tokens` and `real`, but for the pairs of tokens that attention works on.
    pairs: int = 0
    real_pairs: int = 0


class Watched(Message):
    laps: list[Lap]
    samples: list[Sample]
    page_faults: int
    page_fault_seconds: float
    padding: Padding
    #: The number of DDP forward passes whose gradients will be all-reduced.
    synced_forwards: int
    #: The samples from after the last step.
    tail: list[Sample] = field(default_factory=list)
    validates_with_gradients: Frame | None = None
    peak_bytes: int = 0
    #: The memory on the training's device that plugins' caches take once they are full.
    cache_bytes: int = 0
    #: For each optimization that has fallen back, the reason.
    fallbacks: dict[str, str] = field(default_factory=dict)


class Facts(Message):
    #: These four are in bytes.
    weights: int
    gradients: int
    optimizer_state: int
    free_memory: int
    #: The number of devices of an `nn.DataParallel`, if there is one.
    data_parallel: int | None
    graph_breaks: list[tuple[Site, str]] = field(default_factory=list)


class Table(Message):
    """An embedding table whose gradient is dense."""

    module: str
    rows: int
    #: The number of rows whose gradient was not zero in one step.
    rows_read: int
    #: The table's share of all trained values.
    share: float


class Inspection(Message):
    """What the tensors of one step show, which a trace cannot."""

    #: The modules whose weights get gradients that no optimizer reads, and their number of values.
    unused_modules: list[str] = field(default_factory=list)
    unused_values: int = 0
    tables: list[Table] = field(default_factory=list)
    #: The share of zeros in the largest input of a dropout.
    dropout_zeros: float = 0.0
    #: The most parameter groups of one optimizer, and how many distinct settings they have.
    groups: int = 0
    distinct_groups: int = 0
    #: The modules that have weights, of which none is trained.
    frozen_modules: list[str] = field(default_factory=list)


class Inspect(Request[Inspection]):
    """Take one step, and look at its tensors."""


class Watch(Request[Watched]):
    """Observe some steps without a profiler."""

    steps: int
    #: Whether to end the loader's epoch early, to see what the script does after an epoch.
    ends_epoch: bool = False


class FollowLines(Request[Lines]):
    steps: int
    folder: str


class GetFacts(Request[Facts]):
    pass
