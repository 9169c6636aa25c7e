"""Runs one ladder from its discovery run to its conclusion, and saves after every rung."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from perfadvisor.commands._job import Job
from perfadvisor.commands._progress.measuring import Display
from perfadvisor.commands._setup import discover_or_explain, measured_target, plugin_flags
from perfadvisor.errors import BadInput
from perfadvisor.masking import masked_data
from perfadvisor.measure.discovery import Discovery
from perfadvisor.measure.environment import describe_environment
from perfadvisor.measure.ladder.extras import add_flop_shares
from perfadvisor.measure.ladder.ladder import Ladder
from perfadvisor.measure.runner import Runner
from perfadvisor.measure.sources import SourceChanged
from perfadvisor.optimize.ladder_ending import LadderEnding
from perfadvisor.optimize.proving import Prover
from perfadvisor.process.scratch import Scratch
from perfadvisor.registry import selection
from perfadvisor.registry.tried import tried_plugins
from perfadvisor.report.folder import ResultFolder
from perfadvisor.report.printing import print_result
from perfadvisor.results import resuming
from perfadvisor.results.plugin_info import PluginInfo, describe_stack, with_tried
from perfadvisor.results.timing import Advice, LadderResult, Rung
from perfadvisor.script.editing import patching
from perfadvisor.script.editing.methods import advise
from perfadvisor.script.target import ScriptTarget
from perfadvisor.workload.request import WorkloadOptions


class Asked(BaseModel):
    """The command-line options that decide what is measured. They are stored for --resume."""

    workload: WorkloadOptions = WorkloadOptions()
    opt: list[str] | None = None
    plugins: list[Path] = []
    keep_all: bool = False
    each: bool = False
    no_measure: bool = False
    command: list[str] = []
    patch: Path | None = None
    tries: list[str] = []
    try_env: list[str] = []
    training: int | None = None
    total_steps: int | None = None
    folder: Path = Field(default_factory=Path.cwd)

    @classmethod
    def of(cls, job: Job, kind: str, **switches: bool) -> Self:
        if job.patch and not job.command:
            raise BadInput(
                f"--patch edits your own script. Name it: {kind} --patch FILE -- python train.py"
            )
        has_tries = tried_plugins(job.tries, job.try_env, job.command)
        needs_choosing = selection.asks_for_all(job.names) if job.names else not has_tries
        if switches.get("no_measure") and needs_choosing:
            raise BadInput(
                "--no-measure cannot choose optimizations for you. Name them with --opt A,B."
            )
        shared = {"plugins": job.plugins, "command": job.command, "patch": job.patch}
        shared |= {"tries": job.tries, "try_env": job.try_env}
        shared |= {"training": job.training, "total_steps": job.total_steps}
        return cls.model_validate({"workload": job.request, "opt": job.names, **shared, **switches})


@dataclass
class LadderRun:
    job: Job
    asked: Asked
    folder: ResultFolder
    #: This is updated after every rung, so that an interrupted ladder keeps the finished ones.
    result: LadderResult | None = None
    display: Display = field(default_factory=Display)
    _runner_warnings: list[str] = field(default_factory=list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if self.result:
            try:
                self._runner.sources.require_unchanged()
            except SourceChanged as changed:
                self._withdraw(self.result)
                error = changed
        if self.result and self.result.complete:
            resuming.forget(self.folder.path)
        try:
            self.folder.__exit__()
        finally:  # Show the finished rungs, even after Ctrl-C.
            if self.result:
                print_result(self.result, not self.display.shows_header)
                self.folder.print_location()
        if isinstance(error, SourceChanged):
            raise error

    def _withdraw(self, result: LadderResult) -> None:
        """Drop all recommendations: a source file changed, so the rungs ran different code."""
        result.complete, result.recommended, result.edits = False, [], []
        result.command = result.optimized_command = result.own_command = result.patch = None
        result.total, result.total_of, result.verify_commands = None, [], []
        self.folder.save(result)

    def run(self, earlier: LadderResult | None = None) -> None:
        job = self.job
        with Scratch(job.nodes) as scratch:
            catalog = job.catalog(scratch)
            tries = tried_plugins(job.tries, job.try_env, job.command)
            self._plugins = [*tries, *self._select(catalog.plugins)]
            # These are not on the ladder, but the result suggests those that could run.
            names = {plugin.name for plugin in self._plugins}
            others = [
                plugin for plugin in catalog.plugins if not (plugin.name in names or plugin.error)
            ]
            others = others if self.asked.opt is None else []
            target = measured_target(job, catalog, [*self._plugins, *others], scratch)
            can_fork = not (job.nodes and job.command)
            runner = Runner(
                scratch, target, job.timeout, job.one_at_a_time, wants_fork_server=can_fork
            )
            self._runner = runner
            runner.on_pair, runner.on_notice = self.display.pair, self.display.notice
            with self.display:
                self.display.activity("starting the baseline")
                discovery = discover_or_explain(job, runner, [*self._plugins, *others], self.folder)
                result = self._start_result(discovery, earlier)
                result.untried = [
                    plugin.name for plugin in others if not discovery.needs_no_trial(plugin)
                ]
                steps, on_activity = result.total_steps, self.display.activity
                prover = Prover(runner, discovery, bool(job.patch), steps, on_activity)
                ending = LadderEnding(prover, result, job.budget)
                self._conclude(result, discovery, self._climb(result, discovery, ending), ending)

    def _select(self, plugins: Sequence[PluginInfo]) -> list[PluginInfo]:
        names = self.asked.opt
        if names is None and self.asked.no_measure:  # Only the rungs of --try and --try-env run.
            return []
        if names is None:
            return selection.select_defaults(plugins, "script" if self.job.command else "workload")
        if selection.asks_for_all(names) and not selection.with_name(plugins, "all"):
            return selection.select_all(plugins, names)
        allow_conflicts = self.asked.each and not self.asked.no_measure
        return selection.select(plugins, names, allow_conflicts)

    def _start_result(self, discovery: Discovery, earlier: LadderResult | None) -> LadderResult:
        """Create and save the result, with the rungs of an `earlier` one that are still valid."""
        target = self._runner.target
        # This is a rough timing from a few steps. The benchmarks replace it.
        baseline = Rung(
            name="baseline",
            verdict="baseline",
            kept=True,
            step_ms=1000 * discovery.step_seconds,
            samples_per_second=discovery.samples_per_step / discovery.step_seconds or None,
            tokens_per_second=discovery.tokens_per_step / discovery.step_seconds or None,
        )
        result = LadderResult(
            environment=describe_environment(target, discovery.statuses, pinned=True),
            settings={
                **target.settings(),
                **describe_stack(self._plugins),
                "keep_all": self.asked.keep_all,
                "each": self.asked.each,
                "no_measure": self.asked.no_measure,
                "asked": self.asked.model_dump(mode="json"),
            },
            header=target.header(discovery.statuses[0], with_baseline=True),
            steps_per_epoch=discovery.statuses[0].steps_per_epoch,
            rungs=[baseline],
        )
        if isinstance(target, ScriptTarget):
            result.total_steps = target.steps_in_the_run(discovery.statuses[0])
        result.sources = dict(self._runner.sources.checksums)
        if earlier and earlier.sources != result.sources:
            old, new = earlier.sources, result.sources
            changed = next(file for file in (*new, *old) if old.get(file) != new.get(file))
            self.display.notice(
                f"{changed} may have changed since the interruption, so all rungs run again."
            )
        elif earlier:
            names = {plugin.name for plugin in self._plugins}
            result.rungs = [earlier.rungs[0], *(r for r in earlier.rungs[1:] if r.name in names)]
            result.warnings, result.invocation = earlier.warnings, earlier.invocation
        result.total_of = []
        if masked_data(result.settings["asked"]) != result.settings["asked"]:
            resuming.keep(self.folder.path, json.dumps(result.settings["asked"]).encode())
        self.result = result
        self.folder.save(result)
        self.display.begin(result)
        return result

    def _named(self) -> set[str]:
        """Return the names of the optimizations that the user asked for explicitly."""
        names = [name.partition("=")[0].strip() for name in self.asked.opt or ()]
        return {
            plugin.name
            for plugin in self._plugins
            if plugin.is_file or plugin.is_tried or plugin.is_among(names)
        }

    def _climb(
        self, result: LadderResult, discovery: Discovery, ending: LadderEnding
    ) -> list[PluginInfo]:
        budget, display = self.job.budget, self.display

        def rung_done(rung: Rung) -> None:
            self._advise(result, discovery, winners())
            self._save(result)
            display.rung_done(rung)

        def winners() -> list[PluginInfo]:
            return [plugin for plugin in ladder.state.kept() if plugin.name in result.recommended]

        self._runner.on_activity = display.activity
        ladder = Ladder(
            result,
            self._plugins,
            self._runner,
            discovery,
            budget,
            self.asked.keep_all,
            self.asked.each,
            self._named(),
            may_reorder=self.asked.opt is None,
            later_benchmarks=bool(self.job.command),
            compare=ending.compare if self.job.command else None,
            save_log=self.folder.save_log,
            on_rung=rung_done,
            on_early=display.early,
            on_seconds_left=display.expect,
        )
        if not all(map(discovery.needs_no_trial, self._plugins)):
            display.activity("starting a fork server")
            self._runner.use_fork_server(discovery)
        if self.asked.no_measure:
            self._runner.close_idle_worker()
            return ladder.only_check()
        if min_seconds := ladder.scheduler.seconds_for_a_verdict():
            display.warn_if_short(
                budget,
                budget.spent() + min_seconds,
                ladder.scheduler.seconds_wanted(),
                discovery.start_seconds,
            )
        left = ladder.scheduler.seconds_left()
        display.announce(left)
        result.settings["budget"] = round(
            budget.seconds if budget.strict else budget.spent() + left
        )
        ladder.climb()
        return winners()

    def _advise(
        self, result: LadderResult, discovery: Discovery, winners: list[PluginInfo]
    ) -> None:
        """Update the result's commands and edits.

        It is called after every rung, so that an interrupted ladder has them too.
        """
        result.command = self._command("run", winners) if winners else None
        result.verify_commands = [self._command("verify", winners)] if winners else []
        step_ms = result.rungs[0].step_ms
        result.seconds_saved_per_epoch = None
        if (share := result.share_saved()) and result.steps_per_epoch and step_ms:
            result.seconds_saved_per_epoch = result.steps_per_epoch * step_ms * share / 1000
        if self.job.command:
            result.edits, _ = advise(
                discovery.statuses[0], discovery.with_edits(winners), self.job.command
            )
        else:
            result.edits = [
                Advice(optimization=plugin.name, code=plugin.recipe, caution=plugin.hurts or None)
                for plugin in winners
                if plugin.recipe
            ]

    def _conclude(
        self,
        result: LadderResult,
        discovery: Discovery,
        winners: list[PluginInfo],
        ending: LadderEnding,
    ) -> None:
        self._advise(result, discovery, winners)
        if self.job.command:
            result.complete = False  # It is complete only once the edited script has run.
            self._hand_over(result, discovery, winners, ending)
            result.complete = True
        if discovery.flops and not self.asked.no_measure:
            self.display.activity("measuring the device's matmul rate")
            add_flop_shares(result, self._runner, discovery.flops)
        self._save(result)

    def _hand_over(
        self,
        result: LadderResult,
        discovery: Discovery,
        winners: list[PluginInfo],
        ending: LadderEnding,
    ) -> None:
        proposal = ending.rehearsed(winners)
        if not ending.shortens_the_run(proposal):
            result.recommended, winners = [], []
            proposal = ending.rehearsed(winners)
        self._advise(result, discovery, winners)
        result.warnings += [*proposal.warnings, *dict.fromkeys(ending.prover.warnings)]
        assert proposal.edits is not None
        self._runner.sources.require_unchanged()
        patching.deliver(proposal.edits, result, self.job.patch, self._run_words)
        if (patch := result.patch) and proposal.outcome:
            estimate = proposal.outcome.estimate
            patch.verdict, patch.speedup, patch.reason = estimate.verdict, estimate.interval, None
        flags = ["--patch", patch.diff] if patch and patch.diff else []
        flags += ["--candidate", result.own_command] if result.own_command else []
        if flags:
            words = ["perfadvisor", "verify", *flags, "--", *self.job.command]
            result.verify_commands = [*dict.fromkeys([*result.verify_commands, shlex.join(words)])]

    def _save(self, result: LadderResult) -> None:
        # The runner's warnings cover all benchmarks so far, so they replace its earlier ones.
        others = [warning for warning in result.warnings if warning not in self._runner_warnings]
        self._runner_warnings = self._runner.warnings()
        result.warnings = list(dict.fromkeys(others + self._runner_warnings))
        self.folder.save(result)

    def _flags(self, winners: Sequence[PluginInfo]) -> list[str]:
        # Pass every plugin file if the arguments have a setting for a plugin that did not win.
        has_settings = any(plugin.settings for plugin in self._plugins if plugin not in winners)
        labels = ",".join(plugin.label for plugin in winners if not plugin.is_tried)
        opt_flag = ["--opt", labels] if labels else []
        return opt_flag + plugin_flags(self._plugins if has_settings else winners)

    def _run_words(self, plugins: Sequence[PluginInfo]) -> list[str]:
        return ["perfadvisor", "run", *self._flags(plugins), *self.job.request.flags(), "--"]

    def _command(self, name: str, winners: list[PluginInfo]) -> str:
        """Return the `run` or `verify` command line that turns on the winners."""
        words = ["perfadvisor", name, *self._flags(winners)]
        job = replace(self.job, command=with_tried(self.job.command, winners))
        if name == "verify" and job.command != self.job.command:
            words, job = [*words, "--candidate", shlex.join(job.command)], self.job
        return shlex.join([*words, *job.target_arguments])
