"""The messages between the coordinator and its workers.

A worker may run in a script's own environment, so this needs only Python 3.9's standard library.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

if TYPE_CHECKING:
    from typing import dataclass_transform
else:  # it is only for type checkers, and Python 3.9 lacks it
    dataclass_transform = lambda **_: lambda cls: cls  # noqa: E731

#: Holds the path of the worker's folder. The `_FILE` constants below name files in that folder.
FOLDER_VARIABLE = "PERFADVISOR_WORKER"
#: If this is set, the worker records which config files the script reads.
CONFIGS_VARIABLE = "PERFADVISOR_NOTE_CONFIGS"
#: Explains which file was memory-mapped read-only instead of being copied.
READ_ONLY_MAP_FILE = "read-only-map"
#: Holds the path of the file in which a worker records its imports.
IMPORT_LOG_VARIABLE = "PERFADVISOR_NOTE_IMPORTS"
#: Holds the arguments of a script's fork server.
FORK_SERVER_VARIABLE = "PERFADVISOR_FORK_SERVER"
#: Tells a forked worker how many of the script's last arguments to replace, and with what.
ARGUMENTS_VARIABLE = "PERFADVISOR_ARGUMENTS"
INSTRUCTIONS_FILE, HEARTBEAT_FILE, CURVE_FILE = "instructions", "heartbeat", "curve"
#: On this signal, each of a worker's processes appends its Python stack to this file.
STACKS_SIGNAL, STACKS_FILE = 61, "stacks"
#: Reasons for pausing the clock. An epoch's start has two parts, because a script may do other work
#: between creating the loader's iterator and fetching the first batch.
EPOCH_START, FIRST_BATCH = "epoch_start", "first_batch"
#: In a trace, this range surrounds a wait for the GPU that is ours and not the script's.
OWN_WAIT = "perfadvisor waits"
#: The phase in which a rank waits for the others.
WAITING = "all_reduce"
# Stale gradients and lost momentum show only in a second step. A second step also helps to tell a
# real difference from a ReLU that happened to flip in just one.
CHECKED_STEPS = 2
#: Enough for a first step, the steps before the check, two checked steps and a timed block.
MIN_SCRIPT_STEPS = 8
#: Two keys of `CheckReport.settings`.
WEIGHTS_SETTING, BATCHES_SETTING = "the number of weights", "the number of batches in an epoch"

_TAG = "__message__"
_TYPES: dict[str, type] = {}
Reply = TypeVar("Reply")


class Sendable:
    """An object that can be sent between processes. Its constructor must accept its attributes."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _TYPES[cls.__name__] = cls


@dataclass_transform(field_specifiers=(field,))
class Message(Sendable):
    """The base class of all messages. Each subclass automatically becomes a dataclass."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__()
        dataclass(cls, **options)


def encode(value: object) -> bytes:
    """Return the value as one line of JSON."""

    def fields(item: object) -> object:
        if not isinstance(item, Sendable):
            return str(item)
        return {_TAG: type(item).__name__, **vars(item)}

    return json.dumps(value, default=fields).encode() + b"\n"


def decode(line: bytes, expected: type[Reply]) -> Reply:
    value = json.loads(line, object_hook=lambda d: _TYPES[d.pop(_TAG)](**d) if _TAG in d else d)
    if not isinstance(value, expected):
        raise TypeError(f"expected {expected.__name__}, but got {type(value).__name__}")
    return value


# Messages that a worker starts with


class PluginSpec(Message):
    #: A module's name, or the absolute path of a file.
    location: str
    choice: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)


class Profiling(Message):
    """The options of `run`: how many steps are in the PROFILE range, and how to record them."""

    steps: int | None = None
    warm_up: int = 3
    sync_ranges: bool = False
    op_ranges: bool = False
    trace_into: str | None = None


class Proof(Message):
    """The settings of one full run of `verify`."""

    steps: int | None = None
    #: If above 0, this is a rerun of the baseline, and the number seeds the noise that is added.
    rerun: int = 0
    #: Whether the rerun also uses different random numbers for augmentation.
    different_rng: bool = False


class ShortEpochs(Message):
    """Cuts each epoch short, so that a rehearsal soon reaches the end of one."""

    #: The number of batches in the training loader, and how many of them each epoch keeps.
    batches: int
    kept: int


class Mode(Message):
    checking: bool = False
    #: For `advise`: record where the script creates its objects, and allow tracing its loaders.
    live_profile: bool = False
    #: The host memory that the ranks may use to keep their initial weights for the numerics check.
    spare_bytes: int = 0
    #: Whether a checked step may use random numbers. Compiled code must then use the eager ones.
    may_use_rng: bool = True
    #: Whether to start from a fork server, if the target supports one.
    forked: bool = False
    notes_imports: bool = False
    notes_sources: bool = False
    pin_allocator: bool = True
    #: Makes two workers shuffle alike in every epoch, whatever other random numbers they use.
    same_batches: bool = False
    short_epochs: ShortEpochs | None = None
    #: Each batch keeps only one sample in this many.
    batch_divisor: int = 1
    #: The GPU memory that the other worker of a benchmark holds.
    partner_bytes: int = 0
    #: Whether each loader goes round its first few batches.
    repeats_batches: bool = False
    #: Follow the memory from the start: only the system's "peak", or also the "tensors".
    follows_memory: Literal["peak", "tensors"] | None = None
    #: Whether the worker continues through the script's later trainings.
    to_the_end: bool = False
    show_output: bool = False
    keep_losses: bool = False
    profiling: Profiling = field(default_factory=Profiling)
    proof: Proof | None = None


class Instructions(Message):
    label: str
    plugins: list[PluginSpec] = field(default_factory=list)
    mode: Mode = field(default_factory=Mode)
    #: The coordinator's socket. Without one, the worker runs until its training ends.
    address: str | None = None
    #: The location of the copy of the script's folder, if the script runs in a copy.
    copied_under: str = ""
    #: Settings that are specific to the kind of target.
    setup: Message | None = None
    #: With several nodes: this node's name, and the first node's port for this worker's ranks.
    node: str = ""
    port: int = 0
    write_limit: int = 2**62
    #: Which of the script's trainings is measured, counted from 1.
    training: int = 1


# Failures of a worker

FaultKind = Literal[
    "error",
    "out_of_memory",
    "busy",  # a GPU or a port is taken, perhaps by our other worker
    "lost_peer",  # a consequence of another rank's fault
    "unsupported",  # perfadvisor cannot work on this training
    "too_old",  # the script's Python or torch is too old for perfadvisor
    "needs_newer",  # a plugin needs a newer Python or torch than the script's
    "exited",
    "hung",
    "no_step",
    "finished",  # the script ran to its end
]


class Fault(Message):
    kind: FaultKind
    #: The explanation for the user. Code should decide by `kind`.
    text: str
    rank: int | None = None
    #: False for an error that the script may still catch.
    is_fatal: bool = True
    #: The number of steps that the script took before it finished or failed.
    steps: int = 0
    #: The node on which it happened, unless that is the first node.
    node: str = ""

    def is_like(self, other: Fault) -> bool:
        """Whether both are the same error after the same number of steps.

        The line number may differ, since an edit moves lines.
        """
        texts = {fault.text.rpartition(" (")[0] or fault.text for fault in (self, other)}
        return self.steps == other.steps and len(texts) == 1


# A worker's replies


class Ready(Message):
    rank: int
    ranks: int


class Gathered(Message):
    """The replies of all ranks, for a launch in which each rank has its own coordinator."""

    replies: list[Any]


class Lap(Message):
    """The seconds that one step spent in each phase, and in each kind of pause."""

    phases: dict[str, float]
    pauses: dict[str, float]


class BlockTiming(Message):
    seconds: float
    phases: dict[str, float]
    #: The reason and the seconds of each pause of the clock. `seconds` includes the pauses.
    pauses: list[tuple[str, float]] = field(default_factory=list)
    page_faults: int = 0
    samples: int = 0
    laps: list[Lap] = field(default_factory=list)
    #: The number of text tokens, without padding.
    tokens: int = 0
    #: The same with padding, before any plugin has changed a batch.
    padded_tokens: int = 0
    #: The time that the page faults took, in all threads together.
    page_fault_seconds: float = 0.0


class Answer(Message):
    """What a plugin reports about a training before it is applied."""

    unavailable: str | None = None
    in_effect: bool = False
    choices: list[str] = field(default_factory=list)
    #: The seconds that it expects to save in a step.
    saving: float = 0.0
    #: Whether it can be switched on and off between steps.
    switches: bool = False
    #: Whether it has a hook that may capture the step or the optimizer. Switching another plugin on
    #: or off would then have no effect.
    takes_over: bool = False
    #: The fields of each `Edit` that it wrote for this training. They replace its static `patch`.
    edits: list[dict[str, str]] | None = None


class Gpu(Message):
    name: str
    uuid: str
    cudnn: int | None
    free_bytes: int
    reserved_bytes: int


class Site(Message):
    file: str
    line: int
    end_line: int | None = None
    end_column: int | None = None
    #: Only where a model was created: the expressions that referred to it in this frame afterwards,
    #: such as "model" or "trainer.model". A torch wrapper around the model counts as the model.
    holders: list[str] = field(default_factory=list)


class Observation(Message):
    """An object that a script created, or a call that it made."""

    kind: str
    #: The user's own frames, innermost first.
    stack: list[Site]
    #: The name of the class or the method.
    name: str = ""
    #: The number of trained parameters.
    parameters: int = 0
    fused: bool = False
    batch: int | None = None
    workers: int = 0
    #: Whether the user's own code made the call, rather than a library on its behalf.
    is_direct: bool = True
    #: The keywords that its constructor accepts, or None if it accepts any.
    accepts: list[str] | None = None
    #: For a forward pass: the kind of output, and the keys or indices of its fp32 tensors.
    gives: Literal["tensor", "mapping", "sequence", "other"] = "other"
    floats: list[str | int] = field(default_factory=list)
    length: int = 0
    #: The positions of the arguments that are tensors on the model's device.
    tensor_arguments: list[int] = field(default_factory=list)
    #: For a model: the `nn.Module` methods that it overrides, and a child that has all its weights.
    own_methods: list[str] = field(default_factory=list)
    inner: str = ""
    #: For a model that only wraps a network: the network's class.
    network: str = ""
    #: For a model of which the steps call only parts: the names of those parts.
    parts: list[str] = field(default_factory=list)


class Option(Message):
    """An option that the script's command line accepts."""

    #: Such as `--num-workers`, or `data.num_workers` for a key that is set as `KEY=VALUE`.
    word: str
    #: "open" is a config section that accepts new keys, each set as `WORD` + `KEY=VALUE`.
    kind: Literal["switch", "value", "key", "open"]
    #: The variable that it sets or, if it is "open", the class that it is passed to.
    name: str
    choices: list[str] = field(default_factory=list)
    #: Its other spellings.
    aliases: list[str] = field(default_factory=list)


class Framework(Message):
    """A framework that takes part in the training.

    See `FrameworkRun` for `options`, `companions` and `statements`.
    """

    name: str
    title: str
    #: The call that receives its options. `call.name` is the class of the configured object.
    call: Observation | None = None
    #: The names of that class and of its base classes.
    classes: list[str] = field(default_factory=list)
    options: dict[str, dict[str, str]] = field(default_factory=dict)
    companions: dict[str, dict[str, str]] = field(default_factory=dict)
    statements: dict[str, str] = field(default_factory=dict)


class Schedule(Message):
    """The length of the training, in optimizer steps. None means unknown."""

    steps: int | None = None
    #: False if something unpredictable may end the training sooner, or skip steps.
    is_exact: bool = False
    #: Says in words where `steps` comes from.
    source: str = ""
    #: 0 means never, or only after the last step.
    validates_every: int | None = None
    saves_every: int | None = None
    #: The number of optimizer steps that were taken before the probe began to count.
    uncounted: int = 0
    #: Which of the script's trainings this is, counted from 1, and where later ones seem to start.
    training: int = 1
    later_trainings: list[Site] = field(default_factory=list)


class ScriptFacts(Message):
    observations: list[Observation]
    frameworks: list[Framework] = field(default_factory=list)
    backend: str | None = None
    #: "FSDP2", "FSDP1" or "DTensor".
    sharding: str | None = None
    #: The index of the optimizer whose update ends a step.
    anchor: int | None = None
    backwards_per_step: int = 1
    start_seconds: float = 0.0
    first_step_seconds: float = 0.0
    first_epoch_start: float = 0.0
    options: list[Option] = field(default_factory=list)
    schedule: Schedule = field(default_factory=Schedule)
    batches_in_an_epoch: int | None = None
    #: The user's modules and config files. They are only recorded with `Mode.notes_sources`.
    sources: list[str] = field(default_factory=list)
    #: The errors of integrations that could not inspect their framework.
    errors: list[str] = field(default_factory=list)

    def of_kind(self, *kinds: str) -> list[Observation]:
        return [seen for kind in kinds for seen in self.observations if seen.kind == kind]


class Status(Message):
    device: Literal["cpu", "cuda"]
    python: str
    torch: str
    cuda: str | None = None
    gpu: Gpu | None = None
    precision: str = "fp32"
    setup_seconds: float = 0.0
    threads: int = 1
    resident_bytes: int = 0
    memory_bytes: int = 0
    #: The most memory that this rank could have on its device.
    memory_limit: int = 2**62
    finite: bool = True
    parameters: int = 0
    loader_workers: int = 0
    #: The number of batches that each loader worker may have ready.
    prefetch_factor: int = 0
    #: For each plugin: its detail text for the table.
    details: list[str | None] = field(default_factory=list)
    #: For each plugin that was preempted: the plugin that did its job instead, and the hook.
    preempted: list[tuple[str, str] | None] = field(default_factory=list)
    steps_per_epoch: int | None = None
    losses: list[float] = field(default_factory=list)
    script: ScriptFacts | None = None
    #: With several nodes: the name of this rank's node.
    node: str = ""
    #: Identifies the machine, since several nodes may run on one and share its free memory.
    machine: str = ""
    free_bytes: int = 2**62


class Distance(Message):
    """How far one tensor is from the baseline's after a checked step. The figures are norms."""

    group: str
    index: int
    part: str
    name: str
    expected: float
    missing: bool = False
    size: int = 0
    actual: float = 0.0
    error: float = 0.0
    #: The error that rounding the stored value would cause by itself.
    resolution: float = 0.0
    finite: bool = True


class CheckReport(Message):
    steps: list[list[Distance]]
    overflowed: list[bool]
    finite: bool
    #: A checksum of each sample, as it left the loader and after the plugins changed it.
    loaded: list[int]
    used: list[int]
    settings: dict[str, Any]
    precision: str
    noise: float = 0.0
    #: A checksum of the weights before their first update.
    start: int = 0
    #: Whether the checked steps used torch's random number generators.
    drew: bool = True
    #: The dtypes of the tensors that the script holds where it calls its model, by variable name.
    types: dict[str, str] = field(default_factory=dict)
    #: The shape of the first tensor that the script passed to its model, in each checked call.
    shapes: list[list[int]] = field(default_factory=list)
    #: For each tensor of each sample: checksums with and without what may be padding.
    unpadded: list[list[list[int]]] = field(default_factory=list)
    #: Whether a batch holds several samples in one row, which hides them from the checksums.
    is_packed: bool = False
    #: These two have one entry for each plugin.
    in_effect: list[bool | None] = field(default_factory=list)
    details: list[str | None] = field(default_factory=list)


class CastLoss(Message):
    """The precision that a cast to 16 bits cost values that depend on no weight."""

    site: Site
    module: str
    #: The error of the values, as a share of their spread.
    share: float


class RunSummary(Message):
    """The summary that a script's real run writes when it ends."""

    status: Status
    steps: int
    samples: int
    seconds: float


class CurvePart(Message):
    """What one rank of a full run has recorded since it last wrote a part."""

    rank: int
    #: The loss of each step, or None where no loss was seen.
    losses: list[float | None]
    #: The step, the name and the reason for each optimization that fell back.
    fallbacks: list[tuple[int, str, str]]
    #: Only the first part has a status.
    status: Status | None = None


# Requests, which a worker serves between two steps


class Request(Message, Generic[Reply]):
    """A request to a worker. Each rank answers with one `Reply`."""


class RunBlock(Request[BlockTiming]):
    steps: int
    lead_in: int = 0
    measured: bool = False
    by_phase: bool = True
    #: The index, among its allowed cores, of the core on which the first rank starts the block.
    core: int | None = None
    #: Whether the lead-in steps use up the batches that the loader has prefetched.
    empties_queue: bool = False
    trace_into: str | None = None


class Switch(Request[bool]):
    """Switch exactly these plugins on, in addition to those that the worker started with."""

    plugins: list[PluginSpec]
    reset_peak: bool = False


class AskPlugin(Request[Answer]):
    plugin: PluginSpec


class CheckSteps(Request[CheckReport]):
    folder: str
    #: The baseline sets `record`. A control perturbs its weights by `noise`. With `replay`, the
    #: worker trains on the recorded batches.
    record: bool = False
    noise: float = 0.0
    replay: bool = False
    #: A control also rounds its activations and their gradients to this many significant bits.
    bits: int = 0


class WatchCasts(Request[list[CastLoss]]):
    pass


class MeasureMatmul(Request[float]):
    precision: str


class CountFlops(Request[int]):
    pass


class GetStatus(Request[Status]):
    pass


# Replies of the process that reads the plugins' metadata


class Machine(Message):
    gpus: list[str]
    cores: int
    cuda: str | None = None
    nccl: str | None = None
    has_apex: bool = False
    has_triton: bool = False


class Description(Message):
    #: The fields of the plugin's `Optimization`, not yet validated.
    metadata: dict[str, Any] | None = None
    unavailable: str | None = None
    error: str = ""
    traceback: str = ""
