"""The plugin contract: a plugin's metadata, and the hooks that it may implement.

A plugin implements a hook with a function of the same name, decorated with `@hookimpl`. The
function may take any subset of the hook's arguments. Every hook that runs inside the training
process offers three common ones: `training` is the `Training` that the plugin acts on, `choice` is
the text after `=` in `--opt name=choice` or None, and `settings` holds the values of the plugin's
settings.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakSet

import pluggy

if TYPE_CHECKING:
    import torch
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.data import DataLoader

    from perfadvisor.findings import Finding, Profile

hookimpl = pluggy.HookimplMarker("perfadvisor")
_hookspec = pluggy.HookspecMarker("perfadvisor")

Changes = Literal["nothing", "rounding", "random_draws", "gradients", "batches", "mathematics"]
HostName = Literal["workload", "script"]
Goal = Literal["speed", "memory", "both"]
UnlessNamed = Literal["try", "no_edit", "skip"]
Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Edit:
    """A mechanical change to a script's source that has the same effect as the plugin.

    In `code`, perfadvisor fills in `{choice}`, `{device}`, `{model}` and the name of any of the
    plugin's settings in braces. What `code` must be depends on `at`.

    At "loader", "optimizer", "zero_grad" and "copy" (a batch's `.to` call), it is one keyword
    argument for that call.

    At "start" and "model", it is a statement that goes after the imports or after the model is
    created. At "forward", it is a context manager that goes around the model's call.

    At "call", it replaces each call of the function `name`. At "keyword", it is a keyword argument
    for each call of `name` or, if there is no name, for each call that already passes that keyword.

    At "return", it is what the function that begins at `site` returns, with `{input}` for its last
    parameter. At "callee", it defines a function that is called at `site` in place of the one
    with the full name `name`.
    """

    #: The edit applies at this place in the script.
    at: Literal[
        "start", "model", "forward", "loader", "optimizer", "zero_grad", "copy", "call", "keyword",
        "return", "callee",
    ]  # fmt: skip
    #: The edit writes this source code.
    code: str
    #: At "optimizer" and "model", this limits the edit to one class. At "call" and "keyword", it
    #: names the function whose calls are edited.
    name: str = ""
    #: At "return" and "callee", this is the place in the script, as "FILE:LINE".
    site: str = ""


@dataclass
class Optimization:
    """The metadata of an optimization, which `perfadvisor_describe` returns.

    Only `name` and `summary` are required.
    """

    #: Users select the optimization by this name, as in `--opt NAME`. It has no `,` or `=`.
    name: str
    #: This says in one line what the optimization does.
    summary: str
    #: These other names also select the optimization.
    aliases: Sequence[str] = ()
    #: These optimizations come before this one when they are on the same ladder.
    after: Sequence[str] = ()
    #: This optimization cannot work without these others.
    requires: Sequence[str] = ()
    #: This optimization cannot be combined with these others.
    conflicts: Sequence[str] = ()
    #: This says what the optimization may change about the training. The numerics check uses it to
    #: choose the control run that sets its tolerance. With "batches" or "mathematics" it is another
    #: training, which `optimize` only offers apart.
    changes: Changes = "rounding"
    #: This says, in a whole sentence, when the optimization makes training slower or wrong.
    hurts: str = ""
    #: Users are shown this code as the way to get the same effect without perfadvisor.
    edit: str = ""
    #: A ladder without `--opt` is sorted by this number, lowest first.
    order: int = 1000
    #: A ladder without `--opt` tries the optimization on these hosts: the built-in workload, users'
    #: scripts, or both.
    default_for: Sequence[HostName] = ("workload", "script")
    #: Set this if the first steps may take minutes, so that they are not mistaken for a hang.
    slow_start: bool = False
    #: `--patch` writes these edits.
    patch: Sequence[Edit] = ()
    #: This maps the name of an integration to that framework's own option for the optimization,
    #: written as `Class(keyword=value)`.
    framework_options: Mapping[str, str] = field(default_factory=dict)
    #: This maps a part of an error message to advice on what the user can do about that error.
    remedies: Mapping[str, str] = field(default_factory=dict)
    #: This maps a phase to the share of its time that the optimization may save. A guess is enough:
    #: perfadvisor uses it to decide what to try first. It may also name "page_faults" or "padding",
    #: whose time `optimize` measures even if it has no time for a profile.
    saves: Mapping[str, float] = field(default_factory=dict)
    #: This decides when the optimization is kept. With "speed", it must be faster. With "memory",
    #: it must save memory, and it is tried only when the user names it or memory is short. Its
    #: choices go from the least saving to the most. With "both", it must be faster, or save memory
    #: at the same speed.
    goal: Goal = "speed"
    #: This maps each of the plugin's settings to its default, which also gives the setting's type.
    #: Users change one with `--set NAME.KEY=VALUE`.
    settings: Mapping[str, bool | int | float | str] = field(default_factory=dict)
    #: The optimization runs matrix multiplications in this 16-bit type. A script's ladder skips it
    #: on hardware where that type is slow, unless the user names it.
    computes_in: Literal["bf16", "fp16"] | None = None
    #: These are common names of a script's own command-line option that does the same, each as
    #: "NAME=VALUE". Other spellings of the value may follow after `|`. More pairs may follow after
    #: spaces, and are set too if the script has those options.
    own_options: Sequence[str] = ()
    #: `requires` applies only on these hosts.
    requires_in: Sequence[HostName] = ("workload", "script")
    #: This restricts an optimization that may go wrong late in a run, unless the user names it.
    #: With "skip", it is not tried. With "no_edit", it is handed over only as a plugin, which can
    #: notice the problem, and not as an edit. With "try", there is no restriction.
    unless_named: UnlessNamed = "try"
    #: Set this if the optimization gains only once each sample has been seen. It is then timed on
    #: batches that repeat, and the whole run's estimate counts no gain in the first epoch.
    fills_a_cache: bool = False
    #: Set this if only the script's or its framework's own options can turn the optimization on.
    #: `optimize` then tries the edited script, and never hands the plugin over.
    only_as_edit: bool = False


@dataclass(eq=False)
class Training:
    """The training run that a plugin acts on.

    Its lists fill up as perfadvisor discovers the objects, so they may be empty in an early hook.
    """

    #: The model trains on this device.
    device: torch.device
    #: This says whose training loop is running: the built-in workload's or a user's script's.
    host: HostName
    #: This is the global rank of this process.
    rank: int = 0
    #: This is the number of ranks in the run, also called the world size.
    ranks: int = 1
    #: This rank may use this many CPU cores.
    cores: int = 1
    #: These are the models that take part in the training, without DDP or compile wrappers.
    models: list[torch.nn.Module] = field(default_factory=list)
    #: These are the optimizers that update the models.
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)
    #: These are the data loaders that feed the training steps.
    loaders: list[DataLoader[Any]] = field(default_factory=list)
    #: Autocast was seen to use this type in the forward pass. It is None if autocast was off. This
    #: field and the next three record what the steps did, for `perfadvisor_in_effect`.
    autocast_dtype: torch.dtype | None = None
    #: This says whether `zero_grad` set the gradients to None. It is None if that was not seen.
    grads_set_to_none: bool | None = None
    #: This is True if autograd's anomaly detection was on.
    detects_anomalies: bool = False
    #: This is True if a batch was copied to the device without `non_blocking`.
    copies_block: bool = False
    #: This maps each weight that a plugin holds in 16 bits to the fp32 copy that the optimizer
    #: updates.
    masters: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)
    #: These are the `DistributedDataParallel` wrappers around the models.
    replicas: list[DistributedDataParallel] = field(default_factory=list)
    #: This is True in a script's real run, where a plugin that cannot continue should fall back so
    #: that the training goes on. It is False in a measurement, where the failure should show.
    is_real_run: bool = False
    #: This maps the name of each optimization that has fallen back to the reason.
    stepped_aside: dict[str, str] = field(default_factory=dict)
    #: This is True if the training uses its own `GradScaler`.
    scales_its_loss: bool = False
    #: This counts the updates that a plugin skipped because its loss scale made the gradients
    #: overflow.
    skipped_updates: int = 0
    #: These are a script's latest batches, as its loaders returned them. They are kept only during
    #: the discovery run and the numerics check.
    batches: list[Any] = field(default_factory=list)
    #: A script's latest step had this many backward passes.
    backward_passes: int = 0
    #: This is True if the steps run under the numerics check. A plugin may then choose the case
    #: that is hardest for it.
    is_checked: bool = False
    #: This is True if `nn.DataParallel` runs a copy of the model on each of several GPUs. The
    #: copies get no `forward` or compiled call that a plugin has set.
    is_data_parallel: bool = False
    #: These other modules with weights were called without gradients in a script's first step.
    teachers: WeakSet[torch.nn.Module] = field(default_factory=WeakSet)
    #: A plugin enters here, under any key, the host memory that its cache takes once it is full.
    cache_bytes: dict[object, int] = field(default_factory=dict)

    def step_aside(self, name: str, why: str) -> None:
        """Record that the optimization `name` has fallen back to the script's own behaviour.

        The user is warned once, with `why` as the reason. The plugin itself must stop acting.
        """
        if name not in self.stepped_aside and self.rank == 0:
            print(f"perfadvisor: {name} falls back: {why}", file=sys.stderr)
        self.stepped_aside.setdefault(name, why)


class Hooks:
    """The hooks that a plugin, an advice rule or an integration may implement.

    When several plugins implement a hook, they are called in ladder order, except for those marked
    `tryfirst` or `trylast`.
    """

    @_hookspec
    def perfadvisor_describe(self) -> Optimization | None:
        """Return the plugin's metadata. This is the only hook that a plugin must implement."""

    @_hookspec
    def perfadvisor_advise(self, profile: Profile) -> Finding | list[Finding] | None:
        """Return what an advice rule finds in `profile`, or None if it finds nothing.

        `perfadvisor advise` calls this hook in the coordinator, not in the training process, so
        `profile` is its only argument.
        """

    @_hookspec
    def perfadvisor_integration(self) -> Any:
        """Return the `Integration` that describes a framework.

        This hook is called only on modules in the entry-point group `perfadvisor.integrations`.
        """

    @_hookspec
    def perfadvisor_unavailable(
        self, training: Training, choice: str | None, settings: Settings
    ) -> str | None:
        """Return the reason why the optimization cannot work here, or None if it can.

        This hook is called before the optimization is tried. The lists in `training` may still be
        empty.
        """

    @_hookspec
    def perfadvisor_watch(
        self, training: Training, choice: str | None, settings: Settings
    ) -> AbstractContextManager[Any] | None:
        """Return a context manager with which to observe one forward pass of a script, or None.

        The context lasts from a model's call until `backward`, and that pass runs uncompiled. It is
        entered once before the plugin is asked about the baseline, and once in the first step in
        which the plugin is on.
        """

    @_hookspec
    def perfadvisor_in_effect(
        self, training: Training, choice: str | None, settings: Settings
    ) -> bool | None:
        """Return whether the optimization is active, or None if the plugin cannot tell.

        This hook is called after a few steps. If it returns True for the baseline, the verdict is
        `already_on`. If it returns False with the plugin on, the verdict is `unavailable`.
        """

    @_hookspec
    def perfadvisor_choices(
        self, training: Training, choice: str | None, settings: Settings
    ) -> Sequence[str] | None:
        """Return the values of `choice` that a ladder should try, or None.

        The ladder tries them in order, for as long as each is faster than the one before.
        """

    @_hookspec
    def perfadvisor_saving(
        self, training: Training, choice: str | None, settings: Settings
    ) -> float | None:
        """Return the seconds that a step is likely to save, if the plugin has measured that.

        `optimize` uses it to decide what to try. It is never shown as a speedup.
        """

    @_hookspec
    def perfadvisor_edits(
        self, training: Training, choice: str | None, settings: Settings
    ) -> Sequence[Edit] | None:
        """Return edits written for this particular script, in place of `Optimization.patch`.

        Return None to use `Optimization.patch`, or an empty list if no edit would work.
        """

    @_hookspec
    def perfadvisor_detail(
        self, training: Training, choice: str | None, settings: Settings
    ) -> str | None:
        """Return a few words on what the optimization did, or None.

        This hook is called after a few steps, and its text appears in the results table.
        """

    @_hookspec
    def perfadvisor_switch(
        self, training: Training, choice: str | None, settings: Settings
    ) -> Callable[[], object] | None:
        """Return a function that turns the optimization off again, or None.

        This hook lets a ladder time the optimization inside one running process. Many times,
        between steps, the ladder calls this hook and then the `setup`, `model` and `optimizer`
        hooks. The returned function must undo all that those three change. This hook must change
        nothing itself. If it returns None, the optimization is timed in fresh processes.
        """

    @_hookspec
    def perfadvisor_setup(self, training: Training, choice: str | None, settings: Settings) -> None:
        """Change process-wide settings. This hook is called once, before the first forward pass."""

    @_hookspec
    def perfadvisor_model(
        self, model: torch.nn.Module, training: Training, choice: str | None, settings: Settings
    ) -> None:
        """Change `model` in place.

        This hook is called for each model, before DDP wraps it and before the optimizer's first
        step.
        """

    @_hookspec
    def perfadvisor_ddp(
        self, options: dict[str, Any], training: Training, choice: str | None, settings: Settings
    ) -> None:
        """Change `options`, the keyword arguments of `DistributedDataParallel`, in place.

        This hook is called just before DDP wraps a model.
        """

    @_hookspec
    def perfadvisor_shard(
        self,
        module: torch.nn.Module,
        options: dict[str, Any],
        training: Training,
        choice: str | None,
        settings: Settings,
    ) -> None:
        """Change `module` or `options` in place, just before `fully_shard(module, **options)`.

        This is the last moment at which the module's weights are unsharded. `perfadvisor_model` is
        called later.
        """

    @_hookspec
    def perfadvisor_replica(
        self,
        replica: DistributedDataParallel,
        training: Training,
        choice: str | None,
        settings: Settings,
    ) -> None:
        """Change `replica`, a DDP wrapper, in place, just after it has been created."""

    @_hookspec
    def perfadvisor_optimizer(
        self,
        optimizer: torch.optim.Optimizer,
        training: Training,
        choice: str | None,
        settings: Settings,
    ) -> torch.optim.Optimizer | None:
        """Change `optimizer` in place and return None, or return another optimizer to use.

        This hook is called before the optimizer's first step, and again after a script has loaded
        the optimizer's state.
        """

    @_hookspec
    def perfadvisor_loader(
        self, loader: DataLoader[Any], training: Training, choice: str | None, settings: Settings
    ) -> None:
        """Change `loader`, a training data loader, in place, before it is first iterated."""

    @_hookspec
    def perfadvisor_epoch(
        self, loader: DataLoader[Any], training: Training, choice: str | None, settings: Settings
    ) -> None:
        """Prepare `loader`, a training data loader, for an epoch.

        This hook is called only in scripts, each time that the loader is about to be iterated.
        """

    @_hookspec
    def perfadvisor_validation_loader(
        self, loader: DataLoader[Any], training: Training, choice: str | None, settings: Settings
    ) -> None:
        """Change `loader`, which a script is about to iterate for validation, in place.

        This hook is called before each such pass. The numerics check does not cover validation, so
        the plugin itself must make sure that the batches stay the same.
        """

    @_hookspec
    def perfadvisor_batch(
        self, batch: Any, training: Training, choice: str | None, settings: Settings
    ) -> Any:
        """Return a replacement for `batch`, or None to keep it.

        This hook is called for each batch that a training loader returns.
        """

    @_hookspec
    def perfadvisor_input(
        self, tensor: torch.Tensor, training: Training, choice: str | None, settings: Settings
    ) -> torch.Tensor | None:
        """Return a replacement for `tensor`, or None to keep it.

        This hook is called for each tensor that is passed to the model as an argument.
        """

    @_hookspec
    def perfadvisor_phase(
        self, name: str, training: Training, choice: str | None, settings: Settings
    ) -> AbstractContextManager[Any] | None:
        """Return a context manager to enter around the phase `name`, or None.

        The phase "step" is the whole step. It contains the phases "data", "zero_grad", "forward",
        "backward" and "optimizer".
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
        """Run the whole step after the "data" phase, and return the loss and the outputs.

        This hook is called only in the built-in workload. `inputs` and `labels` are the batch, and
        `compute(inputs, labels)` runs the step in the usual way, with the other plugins' hooks.
        Return None to leave the step to the next plugin or to the workload.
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
        """Clear the gradients of `parameters` and return True.

        Return None to leave the work to the next plugin or to the training. `fills` is True if the
        training asked to fill the gradients with zeros instead of setting them to None.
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
        """Run the backward pass of `loss` and return True.

        Return None to leave the work to the next plugin or to the training. A pass that retains its
        graph is offered only to an implementation that takes `retain_graph`. A script's call with
        any other option is not offered.
        """

    @_hookspec
    def perfadvisor_optimizer_step(
        self,
        optimizer: torch.optim.Optimizer,
        training: Training,
        choice: str | None,
        settings: Settings,
    ) -> bool | None:
        """Step `optimizer` and return True.

        Return None to leave the work to the next plugin or to the training. A script's call with a
        closure or any other argument is not offered.
        """

    @_hookspec
    def perfadvisor_save_state(
        self, training: Training, choice: str | None, settings: Settings
    ) -> Any:
        """Return the plugin's state, for a checkpoint of `perfadvisor train`.

        The state may consist of tensors, numbers, strings, lists and dicts.
        """

    @_hookspec
    def perfadvisor_load_state(
        self, state: Any, training: Training, choice: str | None, settings: Settings
    ) -> None:
        """Restore `state`, which `perfadvisor_save_state` returned.

        This hook is called before the first step of a resumed run.
        """
