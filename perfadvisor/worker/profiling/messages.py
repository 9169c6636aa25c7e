"""What a worker is asked for `advise`, and what it says."""

from __future__ import annotations

from dataclasses import field

from perfadvisor.protocol import Lap, Message, Request, Site

#: While the first is in a worker's folder, each loader process keeps a file of the second.
LOADER_WANTED_FILE, LOADER_FILES = "follow-the-loader", "loader-*"
#: Holds a `Sample` with the length of a step that is taking long.
OVERDUE_FILE = "overdue"
#: A range in the trace, by which its clock is set against that of the lines.
CLOCK_RANGE = "perfadvisor clock"
#: The `module_class` of the node at which a loader begins to make a batch.
FETCHING = "fetching"


class Frame(Message):
    file: str
    line: int
    function: str
    #: It is not a library's.
    is_own: bool


class Node(Message):
    """One place in the tree of calls: a line, a module or, with neither, a checkpointed region."""

    parent: int
    frame: Frame | None = None
    module: str = ""
    module_class: str = ""
    runs: int = 0
    #: How often the tracer was called here, which is what following it cost.
    events: int = 0
    #: Only in a loader's process.
    seconds: float = 0.0


class Lines(Message):
    #: The first is the root.
    nodes: list[Node]
    trace_file: str
    #: Pairs of doubles: a time, and the node that ran from then on.
    visits_file: str
    #: The time inside each `CLOCK_RANGE`.
    clock_times: list[float]


class LoaderLines(Message):
    nodes: list[Node]
    batches: int
    #: Of a batch that was not followed.
    plain_seconds: float | None


class Sample(Message):
    """Where the script was found, outside the phases of a step."""

    lap: int
    #: Why the clock was stopped, if it was.
    pause_kind: str
    stack: list[Frame]
    #: It was inside a module or a loader.
    in_torch: bool
    seconds: float


class Padding(Message):
    """Sums over the inputs of some forward passes."""

    source: str = ""
    tokens: int = 0
    real: int = 0
    #: Without the columns that are padding in every row.
    trimmed: int = 0
    #: The same over pairs of tokens, as attention has them.
    pairs: int = 0
    real_pairs: int = 0


class Watched(Message):
    laps: list[Lap]
    samples: list[Sample]
    page_faults: int
    page_fault_seconds: float
    padding: Padding
    #: Forward passes of a DDP model whose gradients will be all-reduced.
    synced_forwards: int
    #: Those after the last step.
    tail: list[Sample] = field(default_factory=list)


class Facts(Message):
    #: In bytes.
    weights: int
    gradients: int
    optimizer_state: int
    free_memory: int
    #: The devices of an `nn.DataParallel`, if there is one.
    data_parallel: int | None
    graph_breaks: list[tuple[Site, str]] = field(default_factory=list)


class Watch(Request[Watched]):
    """Steps with no profiler."""

    steps: int
    #: The script's loader ends early, so that what follows an epoch is seen.
    ends_epoch: bool = False


class FollowLines(Request[Lines]):
    steps: int
    folder: str


class GetFacts(Request[Facts]):
    pass
