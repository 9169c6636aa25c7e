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

#: Names the worker's folder, which holds these files.
FOLDER_VARIABLE = "PERFADVISOR_WORKER"
#: The file in which a worker is to note its imports; and the arguments of a script's template.
CONFIGS_VARIABLE = "PERFADVISOR_NOTE_CONFIGS"
#: Says which file was mapped read-only in place of being copied.
READ_ONLY_MAP_FILE = "read-only-map"
NOTING_VARIABLE, FORK_SERVER_VARIABLE = "PERFADVISOR_NOTE_IMPORTS", "PERFADVISOR_FORK_SERVER"
#: For a fork of that template: how many of the script's last arguments to replace, and with what.
ARGUMENTS_VARIABLE = "PERFADVISOR_ARGUMENTS"
INSTRUCTIONS_FILE, HEARTBEAT_FILE, CURVE_FILE = "instructions", "heartbeat", "curve"
#: On this signal, a worker's processes add their stacks to that file.
STACKS_SIGNAL, STACKS_FILE = 61, "stacks"
#: Why the clock was stopped. A script may do other work between the two halves of an epoch's start.
EPOCH_START, FIRST_BATCH = "epoch_start", "first_batch"
#: The phase in which a rank waits for the others.
WAITING = "all_reduce"
# Stale gradients and lost momentum show only in a second step, and a rare flipped ReLU in one.
CHECKED_STEPS = 2
#: A first step, a lead-up, two checked steps and a turn.
MIN_SCRIPT_STEPS = 8
#: Two of `CheckReport.settings`.
WEIGHTS_SETTING, BATCHES_SETTING = "the number of weights", "the number of batches in an epoch"

_TAG = "__message__"
_TYPES: dict[str, type] = {}
Reply = TypeVar("Reply")


class Sendable:
    """Its attributes can cross between processes, and its constructor takes them back."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _TYPES[cls.__name__] = cls


@dataclass_transform(field_specifiers=(field,))
class Message(Sendable):
    """Each subclass is a dataclass."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__()
        dataclass(cls, **options)


def encode(value: object) -> bytes:
    """One line of JSON."""

    def fields(each: object) -> object:
        if not isinstance(each, Sendable):
            return str(each)
        return {_TAG: type(each).__name__, **vars(each)}

    return json.dumps(value, default=fields).encode() + b"\n"


def decode(line: bytes, expected: type[Reply]) -> Reply:
    found = json.loads(line, object_hook=lambda d: _TYPES[d.pop(_TAG)](**d) if _TAG in d else d)
    if not isinstance(found, expected):
        raise TypeError(f"expected {expected.__name__}, and got {type(found).__name__}")
    return found


# What a worker starts with


class PluginSpec(Message):
    #: A module's name, or the absolute path of a file.
    location: str
    choice: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)


class Profiling(Message):
    """Which steps of a `run` are inside PROFILE, and what marks them."""

    steps: int | None = None
    warm_up: int = 3
    sync_ranges: bool = False
    op_ranges: bool = False
    trace_into: str | None = None


class Proof(Message):
    """One whole run of `verify`."""

    steps: int | None = None
    #: Above 0, it seeds the harmless noise of a rerun of the baseline.
    rerun: int = 0
    #: That noise includes other augmentations.
    different_rng: bool = False


class ShortEpochs(Message):
    #: Those of the training's loader, and how many of them each epoch keeps.
    batches: int
    kept: int


class Mode(Message):
    checking: bool = False
    #: For `advise`: where the script's objects come from is noted, and its loaders can be followed.
    live_profile: bool = False
    #: The host memory in which the ranks may keep their first weights, for the numerics check.
    spare_bytes: int = 0
    #: A checked step may draw random numbers, which compiled code must then draw alike.
    may_use_rng: bool = True
    #: From a template, if the target can have one.
    forked: bool = False
    notes_imports: bool = False
    notes_sources: bool = False
    pin_allocator: bool = True
    #: Two workers shuffle alike in every epoch, whatever else they draw.
    same_batches: bool = False
    short_epochs: ShortEpochs | None = None
    #: The worker goes on through the script's later trainings.
    to_the_end: bool = False
    show_output: bool = False
    keep_losses: bool = False
    profiling: Profiling = field(default_factory=Profiling)
    proof: Proof | None = None


class Instructions(Message):
    label: str
    plugins: list[PluginSpec] = field(default_factory=list)
    mode: Mode = field(default_factory=Mode)
    #: The coordinator's socket. Without one, the worker runs to its own end.
    address: str | None = None
    #: Where the copy of a script's folder is, if it runs in one.
    copied_under: str = ""
    #: What only this kind of target needs.
    setup: Message | None = None
    #: On several nodes: this one's name, and the first one's port for this worker's ranks.
    node: str = ""
    port: int = 0
    write_limit: int = 2**62
    #: Which of a script's trainings is measured, from 1.
    training: int = 1


# How a worker ends badly

FaultKind = Literal[
    "error",
    "out_of_memory",  # it might have run, had it been the only worker; also of a port in use
    "lost_peer",  # only the effect of another rank's fault
    "unsupported",  # perfadvisor cannot work on this training
    "too_old",  # the script's Python or torch, for perfadvisor itself
    "needs_newer",  # a plugin, than the script's Python or torch
    "exited",
    "hung",
    "no_step",
    "finished",  # a script came to its own end
]


class Fault(Message):
    kind: FaultKind
    #: For the user alone.
    text: str
    rank: int | None = None
    #: False for an error that a script may yet catch.
    is_fatal: bool = True
    #: Those that a script took before it finished or failed.
    steps: int = 0
    #: If it happened on another than the first.
    node: str = ""

    def is_like(self, other: Fault) -> bool:
        """The same error after as many steps. Its line may differ, since an edit moves lines."""
        texts = {each.text.rpartition(" (")[0] or each.text for each in (self, other)}
        return self.steps == other.steps and len(texts) == 1


# What a worker says


class Ready(Message):
    rank: int
    ranks: int


class Gathered(Message):
    """Every rank's reply, where each rank has a coordinator of its own."""

    replies: list[Any]


class Lap(Message):
    """The seconds of one step: in each phase, and for each reason that the clock was stopped."""

    phases: dict[str, float]
    pauses: dict[str, float]


class BlockTiming(Message):
    seconds: float
    phases: dict[str, float]
    #: Each time that the clock was stopped: why, and for how many of those seconds.
    pauses: list[tuple[str, float]] = field(default_factory=list)
    page_faults: int = 0
    samples: int = 0
    laps: list[Lap] = field(default_factory=list)
    #: Of a text, without its padding.
    tokens: int = 0


class Answer(Message):
    """What a plugin that is not active makes of a training."""

    unavailable: str | None = None
    in_effect: bool = False
    choices: list[str] = field(default_factory=list)
    #: It can be switched on and off between steps.
    switches: bool = False
    #: It has a hook that may freeze the step or the optimizer, so that others' switches miss them.
    takes_over: bool = False
    #: The fields of each `Edit` that it wrote for this very training, in place of its own `patch`.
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
    #: Where a model was made: the expressions that were that very object in this frame afterwards,
    #: such as "model" or "trainer.model". A wrapper of torch's around it counts as the model.
    holders: list[str] = field(default_factory=list)


class Observation(Message):
    """An object that a script made, or a call in it."""

    kind: str
    #: The user's own frames, innermost first.
    stack: list[Site]
    #: The class, or the method.
    name: str = ""
    #: Those that are trained.
    parameters: int = 0
    fused: bool = False
    batch: int | None = None
    workers: int = 0
    #: It was called or constructed by the user's own line, and not by a library on its behalf.
    is_direct: bool = True
    #: The keywords that its constructor takes. None if it takes any.
    accepts: list[str] | None = None
    #: Of a forward pass: what it returns, and the keys or places in that of fp32 tensors.
    gives: Literal["tensor", "mapping", "sequence", "other"] = "other"
    floats: list[str | int] = field(default_factory=list)
    length: int = 0
    #: The places of its arguments that are tensors on the model's device.
    tensor_arguments: list[int] = field(default_factory=list)
    #: Of a model: the methods of `nn.Module` that it overrides, and a child with all its weights.
    own_methods: list[str] = field(default_factory=list)
    inner: str = ""
    #: Of a model that only wraps a network: the class of that.
    network: str = ""
    #: Of a model that the steps call only in parts: the names of those.
    parts: list[str] = field(default_factory=list)


class Option(Message):
    """One that the script's command line takes."""

    #: Such as `--num-workers`, or `data.num_workers` for a key that is set as `KEY=VALUE`.
    word: str
    #: "open" is a part of a config that takes further keys, each set as `WORD` + `KEY=VALUE`.
    kind: Literal["switch", "value", "key", "open"]
    #: The variable that it sets or, if it is "open", the class that it is passed to.
    name: str
    choices: list[str] = field(default_factory=list)
    #: Its other spellings.
    aliases: list[str] = field(default_factory=list)


class Framework(Message):
    """One that takes part in the training. The last three are as in `FrameworkRun`."""

    name: str
    title: str
    #: The call that takes its options. Its name is the class of the object that was configured.
    call: Observation | None = None
    #: The names of that class and of those that it inherits from.
    classes: list[str] = field(default_factory=list)
    options: dict[str, dict[str, str]] = field(default_factory=dict)
    companions: dict[str, dict[str, str]] = field(default_factory=dict)
    statements: dict[str, str] = field(default_factory=dict)


class Schedule(Message):
    """How long the training is, in optimizer steps. None is unknown."""

    steps: int | None = None
    #: False if something that cannot be foreseen may end it sooner, or skip steps.
    is_exact: bool = False
    #: Where that number comes from, in words.
    source: str = ""
    #: 0 is never, or only after the last step.
    validates_every: int | None = None
    saves_every: int | None = None
    #: The optimizer steps that were taken before the probe counted the first.
    uncounted: int = 0
    #: Which of the script's trainings this is, from 1, and where others seem to follow.
    training: int = 1
    later_trainings: list[Site] = field(default_factory=list)


class ScriptFacts(Message):
    observations: list[Observation]
    frameworks: list[Framework] = field(default_factory=list)
    backend: str | None = None
    #: "FSDP2", "FSDP1" or "DTensor".
    sharding: str | None = None
    #: The place, among the optimizers, of the one that ends a step.
    anchor: int | None = None
    backwards_per_step: int = 1
    start_seconds: float = 0.0
    first_step_seconds: float = 0.0
    first_epoch_start: float = 0.0
    options: list[Option] = field(default_factory=list)
    schedule: Schedule = field(default_factory=Schedule)
    batches_in_an_epoch: int | None = None
    #: The user's modules and configs, if the worker `notes_sources`.
    sources: list[str] = field(default_factory=list)
    #: Of the integrations that could not read their framework.
    errors: list[str] = field(default_factory=list)

    def of_kind(self, *kinds: str) -> list[Observation]:
        return [each for kind in kinds for each in self.observations if each.kind == kind]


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
    finite: bool = True
    parameters: int = 0
    loader_workers: int = 0
    #: The batches that each of them may have ready.
    prefetch_factor: int = 0
    #: For each plugin: its words for the table; and the plugin and hook that took its job.
    details: list[str | None] = field(default_factory=list)
    preempted: list[tuple[str, str] | None] = field(default_factory=list)
    steps_per_epoch: int | None = None
    losses: list[float] = field(default_factory=list)
    script: ScriptFacts | None = None
    #: On several nodes, this rank's.
    node: str = ""
    #: Several nodes may be one machine, and share the memory that is free there.
    machine: str = ""
    free_bytes: int = 2**62


class Distance(Message):
    """Of one tensor from the baseline's, after a checked step. The figures are norms."""

    group: str
    index: int
    part: str
    name: str
    expected: float
    missing: bool = False
    size: int = 0
    actual: float = 0.0
    error: float = 0.0
    #: What rounding the stored value alone explains.
    resolution: float = 0.0
    finite: bool = True


class CheckReport(Message):
    steps: list[list[Distance]]
    overflowed: list[bool]
    finite: bool
    #: A checksum of each sample, from the loader and after the plugins.
    loaded: list[int]
    used: list[int]
    settings: dict[str, Any]
    precision: str
    noise: float = 0.0
    #: A checksum of the weights before their first update.
    start: int = 0
    #: Whether the checked steps drew from torch's generators.
    drew: bool = True
    #: Of the tensors that the script holds where it calls its model, by their variables.
    types: dict[str, str] = field(default_factory=dict)
    #: Of the first tensor that a script gave its model, in each checked call.
    shapes: list[list[int]] = field(default_factory=list)
    #: For each sample and each of its tensors, checksums with and without what may be padding.
    unpadded: list[list[list[int]]] = field(default_factory=list)
    #: For each plugin.
    in_effect: list[bool | None] = field(default_factory=list)
    details: list[str | None] = field(default_factory=list)


class CastLoss(Message):
    """What a cast to 16 bits did to values that depend on no weight."""

    site: Site
    module: str
    #: Their error, as a share of their spread.
    share: float


class RunSummary(Message):
    """What a script's real run leaves behind."""

    status: Status
    steps: int
    samples: int
    seconds: float


class CurvePart(Message):
    """What one rank of a whole run has to add since its last part."""

    rank: int
    #: Of each step. None where no loss was seen.
    losses: list[float | None]
    #: The step at which an optimization stepped aside, its name, and why.
    fallbacks: list[tuple[int, str, str]]
    #: In its first part.
    status: Status | None = None


# What a worker is asked, between two steps


class Request(Message, Generic[Reply]):
    """Each rank gives one `Reply`."""


class RunBlock(Request[BlockTiming]):
    steps: int
    lead_in: int = 0
    measured: bool = False
    by_phase: bool = True
    #: Which of its cores the first rank starts from.
    core: int | None = None
    #: The lead-in uses up the batches that the loader has prefetched.
    empties_queue: bool = False
    trace_into: str | None = None


class Switch(Request[bool]):
    """Have just these on, beside the plugins that the worker started with."""

    plugins: list[PluginSpec]
    forget_peak: bool = False


class AskPlugin(Request[Answer]):
    plugin: PluginSpec


class CheckSteps(Request[CheckReport]):
    folder: str
    #: The baseline records; a control disturbs its weights; `replay` takes the recorded batches.
    record: bool = False
    noise: float = 0.0
    replay: bool = False
    #: A control also rounds its activations and their gradients to so many significant bits.
    bits: int = 0


class WatchCasts(Request[list[CastLoss]]):
    pass


class MeasureMatmul(Request[float]):
    precision: str


class CountFlops(Request[int]):
    pass


class GetStatus(Request[Status]):
    pass


# What the process that reads the plugins' cards says


class Machine(Message):
    gpus: list[str]
    cores: int
    cuda: str | None = None
    nccl: str | None = None
    has_apex: bool = False
    has_triton: bool = False


class Description(Message):
    #: The fields of its `Optimization`, unchecked.
    metadata: dict[str, Any] | None = None
    unavailable: str | None = None
    error: str = ""
    traceback: str = ""
