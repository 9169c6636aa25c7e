"""`perfadvisor search`: runs `optimize` over all optimizations, and saves the best as a config."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

import yaml

from perfadvisor.commands._job import Job
from perfadvisor.commands._setup import plugin_flags, validate
from perfadvisor.commands.optimize import Optimizing, find_and_hand_over
from perfadvisor.errors import BadInput
from perfadvisor.files import CONFIG_HEADING, write_atomically
from perfadvisor.measure.ladder.checking import untried_rung
from perfadvisor.measure.ladder.extras import time_other_batch_sizes
from perfadvisor.optimize.choosing import NO_TIME
from perfadvisor.optimize.proving import CHANGES, FAILS
from perfadvisor.registry import selection
from perfadvisor.registry.tried import tried_plugins
from perfadvisor.results.base import Interval
from perfadvisor.results.plugin_info import PluginInfo, with_tried
from perfadvisor.results.search import BatchSize, SearchResult, Trial
from perfadvisor.results.timing import Rung
from perfadvisor.workload.config import SWITCHES
from perfadvisor.workload.request import CONFIG_VERSION


def _write_winner(job: Job, winners: Sequence[PluginInfo], paths: Sequence[Path]) -> None:
    """Write the winners as a config, with the user's settings, so that it repeats the run."""
    config = job.config
    settings = config.model_dump(
        mode="json", include=config.model_fields_set - {*SWITCHES, "plugins"}
    )
    for key in ("data", "data_path"):
        if settings.get(key) and Path(settings[key]).is_dir():
            settings[key] = str(Path(settings[key]).resolve())
    labels = [plugin.label for plugin in winners if not plugin.is_tried]
    stored = {"version": CONFIG_VERSION, **settings, "opt": labels}
    if plugin_settings := {plugin.name: plugin.settings for plugin in winners if plugin.settings}:
        stored["plugins"] = plugin_settings
    for path in paths:
        content = yaml.safe_dump(stored, sort_keys=False, allow_unicode=True)
        write_atomically(path, CONFIG_HEADING + content)


@dataclass
class _Searching(Optimizing):
    out: Path | None = None
    is_thorough: ClassVar[bool] = True

    def run(self) -> None:
        self._batch_sizes: list[BatchSize] = []
        super().run()
        self.display.activity("trying other batch sizes")
        batch = self.discovery.samples_per_step
        self._batch_sizes = time_other_batch_sizes(self.runner, self._winners, batch)

    @property
    def _winners(self) -> list[PluginInfo]:
        return self.pipeline.proven.stack if self.pipeline.proven else []

    def _baseline(self) -> Rung:
        rung = Rung(name="baseline", verdict="baseline", kept=True)
        proposal = self.pipeline.proven or self.pipeline.compared
        seconds = self.discovery.step_seconds
        if proposal and proposal.outcome:
            return rung.model_copy(update=dict(proposal.outcome.reference))
        rung.step_ms = 1000 * seconds
        rung.samples_per_second = self.discovery.samples_per_step / seconds or None
        return rung

    def _winner(self, plugin: PluginInfo) -> Rung:
        """Return a winner's rung. It has the whole stack's figures, since only that was timed."""
        proven = self.pipeline.proven
        assert proven and proven.outcome
        rung = Rung(name=plugin.name, verdict="faster", kept=True, **dict(proven.outcome.candidate))
        rung.choice, rung.numerics = plugin.choice, proven.numerics
        rung.speedup, rung.rounds = proven.outcome.estimate.interval, proven.outcome.rounds
        rung.another_training = plugin.changes == "batches"
        if others := ", ".join(other.name for other in proven.stack if other is not plugin):
            rung.reason = f"measured together with {others}"
        return rung

    def _loser(self, plugin: PluginInfo) -> Rung:
        if self.discovery.needs_no_trial(plugin):
            return untried_rung(plugin, self.discovery, self.folder.save_log)
        why = self.result.dropped.get(plugin.name)
        rung = Rung(name=plugin.name, verdict="unclear", reason=why)
        if why and why.startswith(FAILS):
            rung.verdict = "failed"
        elif why and why.startswith(CHANGES):
            rung.verdict, rung.numerics = "changes_results", "differs"
        elif self.result.complete and (not why or plugin.name in self.shortlist.left_out):
            rung.verdict, rung.left_out = "unavailable", True
            rung.reason = why or "it is not likely to shorten this run"
        return rung

    def conclude(self) -> SearchResult:
        job, answer, winners = self.job, super().conclude(), self._winners
        losers = (plugin for plugin in self.plugins if plugin.name not in answer.recommended)
        rungs = [self._baseline(), *map(self._winner, winners), *map(self._loser, losers)]
        result = SearchResult(**{**dict(answer), "kind": "search"}, rungs=rungs)
        result.total = rungs[1].speedup if winners else Interval(value=1, low=1, high=1)
        result.total_verdict = "faster" if winners else "no_change"
        result.total_of, result.total_numerics = answer.recommended, answer.numerics
        result.total_rounds = answer.rounds if winners else []
        result.untried = [name for name, why in answer.dropped.items() if why == NO_TIME]
        result.trials = [
            Trial(reference=[p.label for p in before], candidate=[p.label for p in after])
            for before, after in self.pipeline.trials.made
        ]
        result.batch_sizes = self._batch_sizes
        # An interrupted search with no winner must not replace the config of an earlier one.
        paths = [self.folder.path / "winner.yaml"]
        paths += [self.out] if self.out and (winners or answer.complete) else []
        _write_winner(job, winners, paths)
        result.config_file = str(paths[-1])
        if winners:
            words = ["perfadvisor", "run", "--config-file", str(paths[-1]), *plugin_flags(winners)]
            command = with_tried(job.command, winners)
            result.command = shlex.join([*words, "--", *command] if command else words)
        return result


def _select_plugins(job: Job, plugins: Sequence[PluginInfo]) -> list[PluginInfo]:
    names = job.names or []
    if selection.asks_for_all(names) and not selection.with_name(plugins, "all"):
        chosen = selection.select_all(plugins, names)
    else:
        chosen = selection.select(plugins, names, allow_conflicts=True)
    for plugin in chosen:
        if plugin.goal == "memory":
            raise BadInput(f"search looks for speed. To judge {plugin.name} by memory, use ladder.")
    return [*tried_plugins(job.tries, job.try_env, job.command), *chosen]


def search(job: Job, out: Path | None) -> None:
    job.opt = ["all"] if job.opt is None else job.opt
    # This rejects a bad --try or --try-env before anything starts.
    tried_plugins(job.tries, job.try_env, job.command)
    validate(job, out, takes_total_steps=True)
    find_and_hand_over(job, "search", _select_plugins, partial(_Searching, out=out))
