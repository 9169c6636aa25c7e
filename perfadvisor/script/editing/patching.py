"""Prepares what a script's user gets: the edits, their check, the patch and the command to run."""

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
from perfadvisor.script.editing.writing import with_notebook_copy, write_edits
from perfadvisor.script.target import ScriptTarget


def _self_contained(methods: Sequence[EditMethod], stack: Sequence[PluginInfo]) -> list[EditMethod]:
    """Drop the methods that depend on an optimization which only `perfadvisor run` can turn on."""

    def depends(method: EditMethod, plugin: PluginInfo) -> bool:
        # An edited line that changes the model runs before any plugin, which may be too early.
        must_follow = method.edits_at("model") and plugin.is_among(method.plugin.after)
        return must_follow or plugin.is_among(method.plugin.requires)

    edited = {method.plugin.name for method in methods}
    unedited = [plugin for plugin in stack if plugin.name not in edited]
    kept = [method for method in methods if not any(depends(method, other) for other in unedited)]
    return kept if len(kept) == len(methods) else _self_contained(kept, stack)


def _confirmed(
    confirmation: Confirmation, choices: Sequence[Sequence[EditMethod]], stack: Sequence[PluginInfo]
) -> list[EditMethod]:
    """Return the methods that pass their check, and that depend on none that failed."""
    possible = _self_contained([methods[0] for methods in choices], stack)
    chosen = confirmation.choose([methods for methods in choices if methods[0] in possible])
    if len(kept := _self_contained(chosen, stack)) == len(chosen):
        return chosen
    return _confirmed(confirmation, [[method] for method in kept], stack)


def _with_requirements(
    plugins: Sequence[PluginInfo], stack: Sequence[PluginInfo]
) -> list[PluginInfo]:
    """Add what the plugins require. `run` would add it too, but without the measured choices."""
    needed = [
        plugin
        for plugin in stack
        if plugin in plugins or any(plugin.is_among(p.requires) for p in plugins)
    ]
    return needed if len(needed) == len(plugins) else _with_requirements(needed, stack)


def _choose(
    confirmation: Confirmation,
    choices: Sequence[Sequence[EditMethod]],
    stack: Sequence[PluginInfo],
    has_patch: bool,
    warnings: list[str],
) -> tuple[list[EditMethod], list[EditMethod]]:
    """Return the methods that have run in the form handed over, and those that are only advice."""
    # An option is only a guess until it has run. A code edit is run only if it goes into a patch.
    to_run = [
        [method for method in methods if has_patch or method.kind == "options"]
        for methods in choices
    ]
    to_run = list(filter(None, to_run))
    try:
        if not has_patch and all(methods[0].plugin.is_tried for methods in to_run):
            confirmed = [methods[0] for methods in to_run]  # a --try has already run in this form
        else:
            confirmed = _confirmed(confirmation, to_run, stack)
    except OutOfTime:
        confirmation.numerics = None
        warnings.append("The edits were not run: no time was left.")
        remaining = [
            methods[0] for methods in choices if methods[0].plugin.name not in confirmation.withheld
        ]
        return [], _self_contained(remaining, stack)
    return confirmed, [] if has_patch else _only_advice(choices, confirmed)


def _only_advice(
    choices: Sequence[Sequence[EditMethod]], chosen: Sequence[EditMethod]
) -> list[EditMethod]:
    """Return a code edit to suggest for each optimization that has no chosen method."""
    names = {method.plugin.name for method in chosen}
    unrun: list[EditMethod] = []
    for methods in choices:
        if methods and methods[0].plugin.name not in names:
            unrun += [method for method in methods if method.kind != "options"][:1]
    return unrun


@dataclass
class Edits:
    """The edits that were chosen and run for a stack. Nothing has been written yet."""

    stack: Sequence[PluginInfo]
    confirmation: Confirmation
    #: For each optimization: its automatic edit methods, and the advice for editing by hand.
    all_methods: dict[str, tuple[list[EditMethod], list[Advice]]]
    #: The methods that have run and passed.
    confirmed: list[EditMethod]
    #: The methods that are offered only as advice, and have not run.
    unrun: list[EditMethod]
    has_patch: bool

    @cached_property
    def plan(self) -> EditPlan:
        return self.confirmation.plan([*self.confirmed, *self.unrun])

    @cached_property
    def not_covered(self) -> list[PluginInfo]:
        """The optimizations that the confirmed edits do not fully turn on."""
        advice = self.plan.advice
        incomplete = {
            edit.optimization
            for edit in advice
            if not (edit.in_command or (self.has_patch and edit.in_patch))
        }
        reached = {method.plugin.name for method in self.confirmed} - incomplete
        return [plugin for plugin in self.stack if plugin.name not in reached]

    @property
    def plugins(self) -> list[PluginInfo]:
        """The optimizations that `perfadvisor run` must turn on."""
        return _with_requirements(
            [plugin for plugin in self.not_covered if not plugin.is_tried], self.stack
        )

    def withheld(self, why: str) -> "Edits":
        """Return a copy with no edits except `--try`, so that `perfadvisor run` turns all on."""
        tried = [method for method in self.confirmed if method.plugin.is_tried]
        self.confirmation.withheld |= {
            method.plugin.name: why for method in self.confirmed if method not in tried
        }
        return replace(self, confirmed=tried, unrun=[])

    def script(self) -> ScriptTarget | None:
        """Return the script with the confirmed edits, or None if there are none."""
        if not self.confirmed:
            return None
        return self.confirmation.edited(self.confirmation.plan(self.confirmed))


def prepare(
    stack: Sequence[PluginInfo],
    status: Status,
    runner: Runner,
    has_patch: bool,
    warnings: list[str],
) -> Edits:
    """Choose an edit method for each optimization, and confirm the choices by running them."""
    confirmation = Confirmation(runner, status)
    all_methods = {
        plugin.name: methods_for(status, confirmation.command, plugin) for plugin in stack
    }
    choices = [methods for methods, _ in all_methods.values() if methods]
    confirmed, unrun = _choose(confirmation, choices, stack, has_patch, warnings)
    warnings += confirmation.rejected_options
    return Edits(stack, confirmation, all_methods, confirmed, unrun, has_patch)


def draft(stack: Sequence[PluginInfo], status: Status, runner: Runner, has_patch: bool) -> Edits:
    """Return the edits that `prepare` would try first, unchecked."""
    confirmation = Confirmation(runner, status)
    all_methods = {
        plugin.name: methods_for(status, confirmation.command, plugin) for plugin in stack
    }
    usable = [
        [method for method in methods if has_patch or method.kind == "options"]
        for methods, _ in all_methods.values()
    ]
    preferred = _self_contained([methods[0] for methods in usable if methods], stack)
    choices = [methods for methods, _ in all_methods.values()]
    unrun = [] if has_patch else _only_advice(choices, preferred)
    return Edits(stack, confirmation, all_methods, preferred, unrun, has_patch)


def with_own_option(
    plugin: PluginInfo, below: Edits | None, status: Status, runner: Runner
) -> ScriptTarget | None:
    """Return the script with the edits `below` and its own option for `plugin`, if it has one."""
    confirmation = Confirmation(runner, status)
    methods, _ = methods_for(status, confirmation.command, plugin)
    for method in (method for method in methods if method.kind == "options"):
        return confirmation.edited(confirmation.plan([*(below.confirmed if below else ()), method]))
    return None


def _why_no_patch(edits: Edits, has_own_options: bool) -> str:
    from perfadvisor.script.editing.project import Project  # imported late: LibCST is slow

    if has_own_options and not edits.confirmation.withheld:
        return "no file needs a change"
    script = edits.confirmation.status.script
    files = Project(script).files if script and edits.stack else []
    for file in filter(is_outside, files):
        return f"{file} is outside this folder, and a patch cannot reach it"
    if edits.confirmation.withheld:
        return "its edits were withheld"
    if any(methods for methods, _ in edits.all_methods.values()):
        return "its edits depend on an optimization that has no edit"
    return (
        "no edit can be made automatically" if edits.stack else "there is no optimization to keep"
    )


def deliver(
    edits: Edits,
    result: HandedOver,
    patch_file: Path | None,
    run_words: Callable[[Sequence[PluginInfo]], list[str]],
) -> None:
    """Write the patch, and put the edits and the command to run into `result`.

    `run_words` returns the start of the `perfadvisor run` command for some plugins, up to its `--`.
    """
    plan, confirmation = edits.plan, edits.confirmation
    planned = {method.plugin.name for method in plan.methods}
    by_hand = [
        item
        for name, (_, advice) in edits.all_methods.items()
        if name not in planned
        for item in advice
    ]
    for edit in by_hand:
        edit.withheld = confirmation.withheld.get(edit.optimization, edit.withheld)
    result.edits = with_cautions([*plan.advice, *by_hand], edits.stack)

    patch = result.patch = write_edits(plan, patch_file, result.warnings) if patch_file else None
    own_command = with_notebook_copy(plan.command, patch)
    result.own_command = shlex.join(own_command) if own_command != confirmation.command else None
    if patch:
        patch.numerics = confirmation.numerics
        patch.reason = "not timed" if patch.numerics else "not run: no time was left"
    elif patch_file:
        why = _why_no_patch(edits, bool(result.own_command))
        result.warnings.append(f"{patch_file} was not written: {why}.")
    if edits.stack:
        command = with_tried(
            own_command if edits.confirmed else confirmation.command, edits.not_covered
        )
        result.optimized_command = [*(run_words(edits.plugins) if edits.plugins else ()), *command]
        result.left_to_run = [plugin.name for plugin in edits.plugins]
        if masked_data(command) != command:
            result.warnings.append(f"Before you run the command, put your secret back for {MASK}.")
