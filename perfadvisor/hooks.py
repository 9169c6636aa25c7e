"""The plugin contract: what a plugin says of itself, and the hooks that it may implement.

A hook takes any subset of the arguments listed here. Every hook that runs in the training may take
`training`, `choice` (the text after `=` in `--opt name=choice`, or None) and `settings`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import pluggy

if TYPE_CHECKING:
    import torch
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.data import DataLoader

    from perfadvisor.findings import Finding, Profile

hookimpl = pluggy.HookimplMarker("perfadvisor")
_hookspec = pluggy.HookspecMarker("perfadvisor")

Changes = Literal["nothing", "rounding", "random_draws", "gradients", "batches"]
HostName = Literal["workload", "script"]
Goal = Literal["speed", "memory", "both"]
UnlessNamed = Literal["try", "no_edit", "skip"]
Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Edit:
    """A mechanical change to a script. `{choice}`, `{device}`, `{model}` and settings fill in.

    At "loader", "optimizer", "zero_grad" and "copy" (a batch's `.to`), `code` is one keyword
    argument for that call. At "model" and "start" it is a statement, at "forward" a context
    manager, and at "call" what replaces each call of the function `name`. At "keyword" it is an
    argument for each call of `name` or, without a name, for each call that passes that keyword.
    """

    at: Literal[
        "start", "model", "forward", "loader", "optimizer", "zero_grad", "copy", "call", "keyword"
    ]
    code: str
    #: At "optimizer" and "model", the only class that it is for.
    name: str = ""


@dataclass
class Optimization:
    """An optimization's card."""

    name: str
    summary: str
    aliases: Sequence[str] = ()
    #: Optimizations that come first when they are on the same ladder.
    after: Sequence[str] = ()
    #: Optimizations that it cannot work without.
    requires: Sequence[str] = ()
    conflicts: Sequence[str] = ()
    #: Chooses the control that the numerics check takes its tolerance from.
    changes: Changes = "rounding"
    #: When it makes training slower or wrong.
    hurts: str = ""
    #: The code that gives the same effect without perfadvisor.
    edit: str = ""
    #: Its place on a ladder without --opt: lowest first.
    order: int = 1000
    #: The kinds of training on which a ladder without --opt tries it.
    default_for: Sequence[HostName] = ("workload", "script")
    #: Its first steps may take minutes, which is then not taken for a hang.
    slow_start: bool = False
    #: What `--patch` writes.
    patch: Sequence[Edit] = ()
    #: By the name of an integration: that framework's option for it, as `Class(keyword=value)`.
    framework_options: Mapping[str, str] = field(default_factory=dict)
    #: For a part of an error message, what the user can do about that error.
    remedies: Mapping[str, str] = field(default_factory=dict)
    #: For a phase, the share of it that may be saved: a guess, which orders the attempts.
    saves: Mapping[str, float] = field(default_factory=dict)
    #: With "memory", it is kept if it saves memory, and is tried only when asked for by name.
    #: With "both", it is kept if it is faster, or saves memory at the same speed.
    goal: Goal = "speed"
    #: Its own settings with their defaults, which also give their types. `--set NAME.KEY=VALUE`.
    settings: Mapping[str, bool | int | float | str] = field(default_factory=dict)
    #: The type of its matrix products. Unless named, a script's ladder skips it where that is slow.
    computes_in: Literal["bf16", "fp16"] | None = None
    #: What scripts commonly call an option that does the same, as "NAME=VALUE". A value may have
    #: other spellings after `|`. Further pairs, after spaces, are set too if the script has them.
    own_options: Sequence[str] = ()
    #: The kinds of training in which it needs what it `requires`.
    requires_in: Sequence[HostName] = ("workload", "script")
    #: For one that may go wrong late in a run, unless the user names it: "skip" never tries it, and
    #: "no_edit" hands it over only as its plugin, which notices that.
    unless_named: UnlessNamed = "try"


@dataclass(eq=False)
class Training:
    """The training that a plugin acts on. The lists fill as the objects are met."""

    device: torch.device
    #: Whose training loop it is.
    host: HostName
    rank: int = 0
    ranks: int = 1
    #: CPU cores that this rank may use.
    cores: int = 1
    models: list[torch.nn.Module] = field(default_factory=list)
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)
    loaders: list[DataLoader[Any]] = field(default_factory=list)
    # What was seen during the steps, for `perfadvisor_in_effect`:
    autocast_dtype: torch.dtype | None = None
    grads_set_to_none: bool | None = None
    detects_anomalies: bool = False
    #: A batch was copied to the device without `non_blocking`.
    copies_block: bool = False
    #: For a weight that a plugin holds in 16 bits, the fp32 tensor that the optimizer updates.
    masters: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)
    replicas: list[DistributedDataParallel] = field(default_factory=list)
    #: A script's real run, which must go on. While it is measured, a failure should show instead.
    is_real_run: bool = False
    #: Why, by optimization.
    stepped_aside: dict[str, str] = field(default_factory=dict)
    #: With a `GradScaler` of its own.
    scales_its_loss: bool = False
    #: Updates that a plugin left out, because its loss scale made the gradients overflow.
    skipped_updates: int = 0
    #: While a script is surveyed or checked: its latest batches, as its loaders gave them.
    batches: list[Any] = field(default_factory=list)
    #: Of a script's latest step.
    backward_passes: int = 0
    #: Its steps take the numerics check. A plugin may then choose the case that is hardest for it.
    is_checked: bool = False

    def step_aside(self, name: str, why: str) -> None:
        """Tell the user, once, that the optimization `name` has stopped acting."""
        if name not in self.stepped_aside and self.rank == 0:
            print(f"perfadvisor: {name} steps aside: {why}", file=sys.stderr)
        self.stepped_aside.setdefault(name, why)


class Hooks:
    @_hookspec
    def perfadvisor_describe(self) -> Optimization | None:
        """Return the card. This is the only hook that a plugin must have."""

    @_hookspec
    def perfadvisor_advise(self, profile: Profile) -> Finding | list[Finding] | None:
        """A rule of `advise`. It runs in the coordinator, and takes only `profile`."""

    @_hookspec
    def perfadvisor_integration(self) -> Any:
        """In a module of the group `perfadvisor.integrations`: return its `Integration`."""

    @_hookspec
    def perfadvisor_unavailable(
        self, training: Training, choice: str | None, settings: Settings
    ) -> str | None:
        """Return why it cannot work here, or None. The lists in `training` may be empty."""

    @_hookspec
    def perfadvisor_watch(
        self, training: Training, choice: str | None, settings: Settings
    ) -> AbstractContextManager[Any] | None:
        """In a script: a context to enter once, uncompiled, from a model's call to `backward`.

        That is before the plugin is asked about the baseline, and in its first step when it is on.
        """

    @_hookspec
    def perfadvisor_in_effect(
        self, training: Training, choice: str | None, settings: Settings
    ) -> bool | None:
        """After a few steps: is it on? Asked of the baseline too, for `already_on`."""

    @_hookspec
    def perfadvisor_choices(
        self, training: Training, choice: str | None, settings: Settings
    ) -> Sequence[str] | None:
        """Values of `choice` for a ladder to try, in order, for as long as they get faster."""

    @_hookspec
    def perfadvisor_edits(
        self, training: Training, choice: str | None, settings: Settings
    ) -> Sequence[Edit] | None:
        """In a script: the edits for this very training, in place of its card's `patch`.

        An empty list says that no edit would do.
        """

    @_hookspec
    def perfadvisor_detail(
        self, training: Training, choice: str | None, settings: Settings
    ) -> str | None:
        """After a few steps: a few words for the table on what it did."""

    @_hookspec
    def perfadvisor_switch(
        self, training: Training, choice: str | None, settings: Settings
    ) -> Callable[[], object] | None:
        """Return a function that puts back what `setup`, `model` and `optimizer` would change now.

        With it, a ladder times the optimization inside one running process, and calls those hooks
        between steps, many times. It must change nothing itself. None asks for fresh processes.
        """

    @_hookspec
    def perfadvisor_setup(self, training: Training, choice: str | None, settings: Settings) -> None:
        """Change settings of the process, once, before the first forward pass."""

    @_hookspec
    def perfadvisor_model(
        self, model: torch.nn.Module, training: Training, choice: str | None, settings: Settings
    ) -> None:
        """Change the model in place, before the optimizer's first step and before DDP."""

    @_hookspec
    def perfadvisor_ddp(
        self, options: dict[str, Any], training: Training, choice: str | None, settings: Settings
    ) -> None:
        """Change the keyword arguments of `DistributedDataParallel` in place."""

    @_hookspec
    def perfadvisor_shard(
        self,
        module: torch.nn.Module,
        options: dict[str, Any],
        training: Training,
        choice: str | None,
        settings: Settings,
    ) -> None:
        """Just before `fully_shard(module, **options)`: change either in place.

        It is the last moment at which the module's weights are whole. `model` comes after it.
        """

    @_hookspec
    def perfadvisor_replica(
        self,
        replica: DistributedDataParallel,
        training: Training,
        choice: str | None,
        settings: Settings,
    ) -> None:
        """Change the DDP wrapper in place, just after it was made."""

    @_hookspec
    def perfadvisor_optimizer(
        self,
        optimizer: torch.optim.Optimizer,
        training: Training,
        choice: str | None,
        settings: Settings,
    ) -> torch.optim.Optimizer | None:
        """Change the optimizer in place, or return another.

        Called before its first step, and again after a script has loaded its state.
        """

    @_hookspec
    def perfadvisor_loader(
        self, loader: DataLoader[Any], training: Training, choice: str | None, settings: Settings
    ) -> None:
        """Change a training loader in place, before it is first iterated."""

    @_hookspec
    def perfadvisor_epoch(
        self, loader: DataLoader[Any], training: Training, choice: str | None, settings: Settings
    ) -> None:
        """In a script: a training loader is about to be iterated, for the first time or again."""

    @_hookspec
    def perfadvisor_batch(
        self, batch: Any, training: Training, choice: str | None, settings: Settings
    ) -> Any:
        """Return a replacement for a batch as the loader gave it, or None."""

    @_hookspec
    def perfadvisor_input(
        self, tensor: torch.Tensor, training: Training, choice: str | None, settings: Settings
    ) -> torch.Tensor | None:
        """Return a replacement for a tensor on its way into the model, or None."""

    @_hookspec
    def perfadvisor_phase(
        self, name: str, training: Training, choice: str | None, settings: Settings
    ) -> AbstractContextManager[Any] | None:
        """Return a context manager to enter around this phase, or None.

        "step" holds "data", "zero_grad", "forward", "backward" and "optimizer".
        """

    @_hookspec
    def perfadvisor_step(
        self,
        compute: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]],
        inputs: torch.Tensor,
        labels: torch.Tensor,
        training: Training,
        choice: str | None,
        settings: Settings,
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """In the built-in workload: do all that follows "data", and return the loss and outputs.

        `compute(inputs, labels)` does that the usual way, with the other plugins' hooks.
        """

    @_hookspec
    def perfadvisor_zero_grad(
        self,
        parameters: Iterable[torch.Tensor],
        training: Training,
        choice: str | None,
        settings: Settings,
        fills: bool,
    ) -> bool | None:
        """Clear the gradients and return True, or leave it to others with None.

        With `fills`, the training itself would fill them with zeros.
        """

    @_hookspec
    def perfadvisor_backward(
        self,
        loss: torch.Tensor,
        training: Training,
        choice: str | None,
        settings: Settings,
        retain_graph: bool,
    ) -> bool | None:
        """Run the backward pass and return True, or leave it to others with None.

        A pass that retains its graph is offered only to a hook that takes `retain_graph`.
        """

    @_hookspec
    def perfadvisor_optimizer_step(
        self,
        optimizer: torch.optim.Optimizer,
        training: Training,
        choice: str | None,
        settings: Settings,
    ) -> bool | None:
        """Step the optimizer and return True, or leave it to others with None."""

    @_hookspec
    def perfadvisor_save_state(
        self, training: Training, choice: str | None, settings: Settings
    ) -> Any:
        """Return what a checkpoint must hold for it: tensors, numbers, text, lists and dicts."""

    @_hookspec
    def perfadvisor_load_state(
        self, state: Any, training: Training, choice: str | None, settings: Settings
    ) -> None:
        """Take back what `perfadvisor_save_state` returned, before a resumed run's first step."""
