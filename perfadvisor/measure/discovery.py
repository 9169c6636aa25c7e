"""What the first run of the baseline showed, and what each plugin made of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from perfadvisor.hooks import Edit
from perfadvisor.measure.blocks import TimedBlock
from perfadvisor.measure.timed_worker import TimedWorker
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.protocol import EPOCH_START, Answer, Status
from perfadvisor.results.plugin_info import PluginInfo


@dataclass
class Discovery:
    statuses: list[Status]
    step_seconds: float
    samples_per_step: float
    start_seconds: float
    #: By optimization: what it said, or how it took the worker down.
    answers: dict[str, Answer] = field(default_factory=dict)
    failures: dict[str, WorkerFailed] = field(default_factory=dict)
    #: Seconds of a step in each phase.
    phases: dict[str, float] = field(default_factory=dict)
    #: Of one rank's step, if they could be counted.
    flops: int | None = None
    matmul_rates: dict[str, float] = field(default_factory=dict)
    #: The start of each later worker, which is shorter if it is forked.
    restart_seconds: float = 0.0
    #: Those that come before the checked steps.
    lead_steps: int = 1
    tokens_per_step: float = 0.0

    @property
    def precision(self) -> str:
        return self.statuses[0].precision

    def take_step_times(self, blocks: Sequence[TimedBlock], timed: TimedWorker) -> None:
        steps, names = sum(t.steps for t in blocks), {name for t in blocks for name in t.phases}
        self.step_seconds = sum(block.seconds for block in blocks) / steps
        self.phases = {name: sum(t.phases.get(name, 0.0) for t in blocks) / steps for name in names}
        if timed.status.steps_per_epoch:
            self.phases[EPOCH_START] = timed.per_step(timed.epoch_start(first=True) or 0.0)

    def describes(self, statuses: list[Status]) -> bool:
        def facts(ranks: list[Status]) -> list[object]:
            return [(each.device, each.threads, each.loader_workers) for each in ranks]

        return facts(statuses) == facts(self.statuses)

    def loader_is_tight(self, status: Status, step_seconds: float) -> bool:
        """Whether those workers need over half of such a step for the baseline's loading."""
        loading = self.phases.get("data", 0.0) * max(1, self.statuses[0].loader_workers)
        return loading > status.loader_workers * step_seconds / 2 > 0

    def answer(self, plugin: PluginInfo) -> Answer:
        return self.answers.get(plugin.name, Answer())

    def with_edits(self, plugins: list[PluginInfo]) -> list[PluginInfo]:
        """With the edits that their plugins wrote for this very training, where they did."""
        edited = []
        for plugin in plugins:
            if (own := self.answer(plugin).edits) is not None:
                plugin = plugin.changed(edit=plugin.recipe, patch=[Edit(**each) for each in own])  # type: ignore[arg-type]
            edited.append(plugin)
        return edited

    def computes_in(self, plugin: PluginInfo) -> str | None:
        choices = [plugin.choice, *self.answer(plugin).choices[:1]]
        return "fp16" if plugin.computes_in and "fp16" in choices else plugin.computes_in

    def needs_no_trial(self, plugin: PluginInfo) -> bool:
        """Then there is nothing to check or to race."""
        answer = self.answer(plugin)
        return bool(
            plugin.error or plugin.name in self.failures or answer.unavailable or answer.in_effect
        )

    def switches(self, plugin: PluginInfo) -> bool:
        # A peak of memory is surer from a process of its own.
        return self.answer(plugin).switches and plugin.goal == "speed"

    def lets_others_switch(self, plugin: PluginInfo) -> bool:
        """Another's plugin may capture the step as it first finds it, as a CUDA graph does."""
        return plugin.is_built_in and not (plugin.slow_start or self.answer(plugin).takes_over)
