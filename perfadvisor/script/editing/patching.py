"""What is handed over for a script: the edits, their check, the patch, and the command to run."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from perfadvisor.masking import MASK, masked_data
from perfadvisor.measure.runner import Runner
from perfadvisor.process.worker import OutOfTime
from perfadvisor.protocol import Status
from perfadvisor.results.plugin_info import PluginInfo, with_tried
from perfadvisor.results.timing import Advice, HandedOver
from perfadvisor.script.editing.confirming import Confirmation
from perfadvisor.script.editing.methods import EditMethod, EditPlan, methods_for, with_cautions
from perfadvisor.script.editing.patch_file import is_outside
from perfadvisor.script.editing.writing import on_the_copy, write_edits
from perfadvisor.script.target import ScriptTarget


def _standing_alone(methods: Sequence[EditMethod], stack: Sequence[PluginInfo]) -> list[EditMethod]:
    """Without the ways that depend on an optimization which only `perfadvisor run` can give."""

    def depends(method: EditMethod, plugin: PluginInfo) -> bool:
        # A line that changes the model runs before any plugin does, which may be the wrong order.
        must_follow = method.edits_at("model") and plugin.is_among(method.plugin.after)
        return must_follow or plugin.is_among(method.plugin.requires)

    edited = {method.plugin.name for method in methods}
    unedited = [plugin for plugin in stack if plugin.name not in edited]
    kept = [method for method in methods if not any(depends(method, each) for each in unedited)]
    return kept if len(kept) == len(methods) else _standing_alone(kept, stack)


def _confirmed(
    confirmation: Confirmation, choices: Sequence[Sequence[EditMethod]], stack: Sequence[PluginInfo]
) -> list[EditMethod]:
    possible = _standing_alone([methods[0] for methods in choices], stack)
    chosen = confirmation.choose([methods for methods in choices if methods[0] in possible])
    if len(kept := _standing_alone(chosen, stack)) == len(chosen):
        return chosen
    return _confirmed(confirmation, [[method] for method in kept], stack)


def _with_requirements(
    plugins: Sequence[PluginInfo], stack: Sequence[PluginInfo]
) -> list[PluginInfo]:
    """`run` would add these by itself, but without the choices that were measured."""
    needed = [c for c in stack if c in plugins or any(c.is_among(p.requires) for p in plugins)]
    return needed if len(needed) == len(plugins) else _with_requirements(needed, stack)


def _choose(
    confirmation: Confirmation,
    choices: Sequence[Sequence[EditMethod]],
    stack: Sequence[PluginInfo],
    has_patch: bool,
    warnings: list[str],
) -> tuple[list[EditMethod], list[EditMethod]]:
    """The ways that have run as they are handed over, and those that are only advice."""
    # An option is only a guess until it has run. Code is run when it is to go into a patch.
    to_run = [
        [method for method in methods if has_patch or method.kind == "options"]
        for methods in choices
    ]
    to_run = list(filter(None, to_run))
    try:
        if not has_patch and all(methods[0].plugin.is_tried for methods in to_run):
            confirmed = [methods[0] for methods in to_run]  # what was tried has run as it is
        else:
            confirmed = _confirmed(confirmation, to_run, stack)
    except OutOfTime:
        confirmation.numerics = None
        warnings.append("The edits were not run: no time was left.")
        left = [
            methods[0] for methods in choices if methods[0].plugin.name not in confirmation.withheld
        ]
        return [], _standing_alone(left, stack)
    names, unrun = {method.plugin.name for method in confirmed}, []
    for methods in () if has_patch else choices:
        if methods[0].plugin.name not in names:
            unrun += [method for method in methods if method.kind != "options"][:1]
    return confirmed, unrun


@dataclass
class Edits:
    """What has been chosen, and run, for some optimizations. Nothing is written yet."""

    stack: Sequence[PluginInfo]
    confirmation: Confirmation
    #: By optimization: its mechanical ways, and what to do by hand.
    every: dict[str, tuple[list[EditMethod], list[Advice]]]
    confirmed: list[EditMethod]
    unrun: list[EditMethod]
    has_patch: bool

    @cached_property
    def plan(self) -> EditPlan:
        return self.confirmation.plan([*self.confirmed, *self.unrun])

    @cached_property
    def unreached(self) -> list[PluginInfo]:
        advice = self.plan.advice
        in_part = {
            e.optimization for e in advice if not (e.in_command or (self.has_patch and e.in_patch))
        }
        reached = {method.plugin.name for method in self.confirmed} - in_part
        return [plugin for plugin in self.stack if plugin.name not in reached]

    @property
    def plugins(self) -> list[PluginInfo]:
        """Those that `perfadvisor run` must turn on."""
        return _with_requirements([c for c in self.unreached if not c.is_tried], self.stack)

    def withheld(self, why: str) -> "Edits":
        """Without any edit, so that `perfadvisor run` turns all of them on. A `--try` stays."""
        tried = [method for method in self.confirmed if method.plugin.is_tried]
        self.confirmation.withheld |= {w.plugin.name: why for w in self.confirmed if w not in tried}
        return replace(self, confirmed=tried, unrun=[])

    def script(self) -> ScriptTarget | None:
        """With the edits that have run. None if there are none."""
        return (
            self.confirmation.edited(self.confirmation.plan(self.confirmed))
            if self.confirmed
            else None
        )


def prepare(
    stack: Sequence[PluginInfo],
    status: Status,
    runner: Runner,
    has_patch: bool,
    warnings: list[str],
) -> Edits:
    confirmation = Confirmation(runner, status)
    every = {plugin.name: methods_for(status, confirmation.command, plugin) for plugin in stack}
    choices = [methods for methods, _ in every.values() if methods]
    confirmed, unrun = _choose(confirmation, choices, stack, has_patch, warnings)
    warnings += confirmation.passed_over
    return Edits(stack, confirmation, every, confirmed, unrun, has_patch)


def _why_no_patch(edits: Edits, has_own_options: bool) -> str:
    from perfadvisor.script.editing.project import Project  # which imports LibCST

    if edits.confirmation.withheld:
        return "its edits were withheld"
    if has_own_options:
        return "no file needs a change"
    script = edits.confirmation.status.script
    files = Project(script).files if script and edits.stack else []
    for file in filter(is_outside, files):
        return f"{file} is outside this folder, and a patch cannot reach it"
    if any(methods for methods, _ in edits.every.values()):
        return "its edits depend on an optimization that has none"
    return "none of the edits is mechanical" if edits.stack else "there is no optimization to keep"


def deliver(
    edits: Edits,
    result: HandedOver,
    patch_file: Path | None,
    run_words: Callable[[Sequence[PluginInfo]], list[str]],
) -> None:
    """Writes the patch, and gives `result` its edits and its command.

    `run_words` gives the start of the `perfadvisor run` command for some cards, up to its `--`.
    """
    plan, confirmation = edits.plan, edits.confirmation
    planned = {method.plugin.name for method in plan.methods}
    by_hand = [e for name, (_, own) in edits.every.items() if name not in planned for e in own]
    for each in by_hand:
        each.withheld = confirmation.withheld.get(each.optimization, each.withheld)
    result.edits = with_cautions([*plan.advice, *by_hand], edits.stack)

    patch = result.patch = write_edits(plan, patch_file, result.warnings) if patch_file else None
    own_command = on_the_copy(plan.command, patch)
    result.own_command = shlex.join(own_command) if own_command != confirmation.command else None
    if patch:
        patch.numerics = confirmation.numerics
        patch.reason = "not timed" if patch.numerics else "not run: no time was left"
    elif patch_file:
        why = _why_no_patch(edits, bool(result.own_command))
        result.warnings.append(f"{patch_file} was not written: {why}.")
    if edits.stack:
        command = with_tried(
            own_command if edits.confirmed else confirmation.command, edits.unreached
        )
        result.optimized_command = [*(run_words(edits.plugins) if edits.plugins else ()), *command]
        result.left_to_run = [plugin.name for plugin in edits.plugins]
        if masked_data(command) != command:
            result.warnings.append(f"Before you run the command, put your secret back for {MASK}.")
