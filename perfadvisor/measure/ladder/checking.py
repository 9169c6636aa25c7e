"""Decides whether an optimization may be kept at all: it must run, act, and train the same."""

from collections.abc import Callable, Sequence

from perfadvisor.measure.checker import Checked
from perfadvisor.measure.discovery import Discovery
from perfadvisor.measure.runner import Runner
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.registry.selection import prerequisites
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.results.timing import Rung

#: Takes an optimization's name and a worker's output. Returns the file that it was saved to.
SaveLog = Callable[[str, str], str | None]


def _failed(plugin: PluginInfo, cause: str, output: str, save_log: SaveLog) -> Rung:
    log = save_log(plugin.name, output or cause)
    return Rung(name=plugin.name, verdict="failed", reason=cause, log=log)


def _blamed(plugin: PluginInfo, failure: WorkerFailed, save_log: SaveLog) -> Rung:
    if failure.fault.kind == "needs_newer":
        return Rung(name=plugin.name, verdict="unavailable", reason=str(failure))
    return _failed(plugin, str(failure), failure.output, save_log)


def failed_rung(plugin: PluginInfo, failure: WorkerFailed, save_log: SaveLog) -> Rung:
    if any(other.name == plugin.name for other in failure.stack):
        return _blamed(plugin, failure, save_log)
    return _failed(plugin, f"the stack below it failed: {failure}", failure.output, save_log)


def untried_rung(plugin: PluginInfo, discovery: Discovery, save_log: SaveLog) -> Rung:
    """Return the rung of an optimization that the discovery run has shown to need no trial."""
    if plugin.error:
        return _failed(plugin, plugin.error, plugin.traceback, save_log)
    if failure := discovery.failures.get(plugin.name):
        return _blamed(plugin, failure, save_log)
    if reason := discovery.answer(plugin).unavailable:
        return Rung(name=plugin.name, verdict="unavailable", reason=reason)
    return Rung(name=plugin.name, verdict="already_on", reason="the baseline has it already")


def check_plugin(
    runner: Runner, plugin: PluginInfo, below: Sequence[PluginInfo], alone: bool = True
) -> Checked:
    """Run the numerics check on one optimization. Raises `WorkerFailed`.

    It is best checked `alone`, with only what it requires of the stack `below`: the wide tolerance
    of a bf16 rung there could hide its own error.
    """
    runner.on_activity(f"{plugin.name}: checking the numerics")
    stack = [*below, plugin]
    checked = runner.check([*prerequisites(plugin, stack), plugin] if alone else stack)
    if checked.in_effect is False and any(other.is_among(plugin.after) for other in below):
        # It may act only on top of an earlier rung, as persistent workers need workers.
        needing = plugin.changed(requires=[*plugin.requires, *plugin.after])
        checked = runner.check([*prerequisites(needing, stack), plugin])
    if checked.judgement.has_other_batches and plugin.is_tried:
        plugin.changes = "batches"  # in place, so that every stack with it knows
    return checked


def rejected_rung(plugin: PluginInfo, checked: Checked) -> Rung | None:
    """Return the rung of an optimization that did not pass its check, or None if it passed."""
    judgement = checked.judgement
    rung = Rung(
        name=plugin.name, verdict="unavailable", choice=plugin.choice, numerics=judgement.answer
    )
    if judgement.answer == "differs":
        rung.verdict, rung.reason = "changes_results", judgement.reason
        return rung
    if checked.in_effect is not False:
        return None
    rung.reason = "it was applied, but did not take effect"
    if checked.detail:
        rung.reason += f": {checked.detail}"
    if plugin.after:
        rung.reason += f"; it may need {' or '.join(plugin.after)} first"
    return rung
