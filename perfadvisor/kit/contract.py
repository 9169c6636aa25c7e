"""The contract test that every plugin must pass. `doctor` and `perfadvisor.testing` run it."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from perfadvisor.errors import Failure
from perfadvisor.measure.ladder import checking
from perfadvisor.measure.runner import Runner
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.target import Target
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.protocol import Status
from perfadvisor.registry import selection
from perfadvisor.registry.catalog import Catalog
from perfadvisor.report.train_tables import describe_divergence
from perfadvisor.results.doctor import Clause
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.results.timing import Rung
from perfadvisor.script.network_policy import Network
from perfadvisor.script.protection import strongest_protection
from perfadvisor.script.staging import stage
from perfadvisor.script.target import ScriptTarget
from perfadvisor.trainer.resume_check import check_resume
from perfadvisor.workload.config import Config
from perfadvisor.workload.target import SAMPLE_MODEL, WorkloadTarget

CLAUSES = ("card", "workload", "two ranks", "script", "resume")
_SCRIPT = Path(__file__).with_name("sample_script.py")
#: The resume check's length and crash step. Both parts of the run get past the warm-up, after which
#: a CUDA graph starts.
_RESUME = 30, (21,)
#: Checks on a GPU mostly wait for imports and compilers, and time nothing, so several run at once.
_CORES_PER_CHECK, _MAX_PARALLEL_CHECKS = 3, 6


@dataclasses.dataclass
class Contract:
    scratch: Scratch
    catalog: Catalog
    device: str = "auto"
    on_activity: Callable[[str], None] = lambda activity: None
    save_log: Callable[[str, str], str | None] = lambda name, output: None
    #: The target and the statuses of the first baseline that ran.
    first_baseline: tuple[Target, list[Status]] | None = None
    _unavailable: dict[str, str | None] | None = None

    def check(self, plugins: Sequence[PluginInfo], clause: str) -> list[Clause]:
        """Check each plugin against one of `CLAUSES`."""
        if clause == "card":
            return [_check_metadata(plugin) for plugin in plugins]
        plugins = [plugin for plugin in plugins if not plugin.error]
        if clause == "resume":
            target = self._workload(1, test=True)
            if self._unavailable is None:
                self._run(target, plugins, "workload")
            return [self._resume(target, plugin) for plugin in plugins]
        if clause == "script":
            plugins = [plugin.within("script") for plugin in plugins]
            return self._run(self._script(plugins), plugins, clause)
        return self._run(self._workload(2 if clause == "two ranks" else 1), plugins, clause)

    def _stack(self, plugin: PluginInfo) -> list[PluginInfo]:
        """Return the plugin together with the plugins that it requires."""
        known = [plugin if other.name == plugin.name else other for other in self.catalog.plugins]
        return selection.select(known, [plugin.label])

    def _workload(self, ranks: int, test: bool = False) -> WorkloadTarget:
        # Use DDP even for one rank, and a loader worker, so that plugins for those take effect.
        settings = {
            "model": SAMPLE_MODEL,
            "data": "synthetic",
            "batch_size": 8 * ranks,
            "workers": 1,
        }
        config = Config.model_validate({**settings, "gpus": ranks, "device": self.device})
        return WorkloadTarget.prepare(config, self.catalog.machine, self.scratch.new_folder(), test)

    def _script(self, plugins: Sequence[PluginInfo]) -> ScriptTarget:
        needed = [member for plugin in plugins for member in self._stack(plugin)]
        staged = stage(self.scratch.new_folder(), needed)
        command = [sys.executable, "-P", str(_SCRIPT), self.device]
        protection = strongest_protection(self.scratch)
        network = Network(protection.why_network_stays_open)
        return ScriptTarget(command, staged, self.scratch.folder, protection, network=network)

    def _run(self, target: Target, plugins: Sequence[PluginInfo], clause: str) -> list[Clause]:
        runner = Runner(self.scratch, target)
        self.on_activity(f"{clause}: starting the baseline")
        try:
            discovery = runner.discover(plugins)
        except WorkerFailed as failure:
            log = self.save_log("baseline", failure.output)
            raise Failure(f"the baseline does not run: {failure}. Log: {log}") from None
        self.first_baseline = self.first_baseline or (target, discovery.statuses)
        if clause == "workload":
            self._unavailable = {
                name: answer.unavailable for name, answer in discovery.answers.items()
            }
        runner.on_activity = self.on_activity

        def judge(plugin: PluginInfo) -> Clause:
            if discovery.needs_no_trial(plugin):
                return _from_rung(checking.untried_rung(plugin, discovery, self.save_log), clause)
            plugin = plugin.choosing(
                plugin.choice or next(iter(discovery.answer(plugin).choices), None)
            )
            try:
                checked = checking.check_plugin(runner, plugin, self._stack(plugin)[:-1])
            except WorkerFailed as failure:
                return _from_rung(checking.failed_rung(plugin, failure, self.save_log), clause)
            if rejected := checking.rejected_rung(plugin, checked):
                return _from_rung(rejected, clause)
            effect = "takes effect" if checked.in_effect else "runs (it has no in_effect hook)"
            judgement = checked.judgement
            reason = ": ".join(
                filter(None, (f"{effect}; numerics {judgement.answer}", judgement.reason))
            )
            return Clause(plugin=plugin.name, clause=clause, outcome="passed", reason=reason)

        parallel = min(_MAX_PARALLEL_CHECKS, self.catalog.machine.cores // _CORES_PER_CHECK)
        if discovery.statuses[0].device == "cpu" or parallel < 2:
            return list(map(judge, plugins))
        pool = ThreadPoolExecutor(parallel)
        try:
            slowest_first = sorted(plugins, key=lambda plugin: not plugin.slow_start)
            futures = {plugin.name: pool.submit(judge, plugin) for plugin in slowest_first}
            return [futures[plugin.name].result() for plugin in plugins]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _resume(self, target: WorkloadTarget, plugin: PluginInfo) -> Clause:
        clause = Clause(plugin=plugin.name, clause="resume", outcome="failed", reason="")
        if reason := (self._unavailable or {}).get(plugin.name):
            return clause.model_copy(update={"outcome": "skipped", "reason": reason})
        try:
            result = check_resume(
                self.scratch, target, self._stack(plugin), *_RESUME, self.on_activity
            )
        except Failure as failure:
            return clause.model_copy(update={"reason": str(failure)})
        if result.identical:
            clause.outcome, clause.reason = "passed", "the same weights as an uninterrupted run"
        elif result.warnings:  # For example, cuDNN's autotuning picked other algorithms.
            clause.outcome, clause.reason = "skipped", result.warnings[0]
        else:
            clause.reason = f"it differs {describe_divergence(result)}; see perfadvisor_save_state"
        return clause


def _check_metadata(plugin: PluginInfo) -> Clause:
    fault = plugin.error or ("" if plugin.summary.strip() else "its summary is empty")
    outcome = "failed" if fault else "passed"
    return Clause.model_validate(
        {
            "plugin": plugin.name,
            "clause": "card",
            "outcome": outcome,
            "reason": fault or plugin.summary,
        }
    )


def _from_rung(rung: Rung, clause: str) -> Clause:
    # An `unavailable` rung with numerics was applied but did not take effect, which is a failure.
    is_skipped = rung.verdict in ("unavailable", "already_on") and rung.numerics is None
    return Clause(
        plugin=rung.name,
        clause=clause,
        outcome="skipped" if is_skipped else "failed",
        reason=rung.reason or "",
        log=rung.log,
    )
