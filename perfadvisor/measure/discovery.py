"""The result of the discovery run, which is the first run of the baseline."""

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
    """Facts about the baseline, and each plugin's answers about whether it applies to it."""

    statuses: list[Status]
    step_seconds: float
    samples_per_step: float
    start_seconds: float
    #: By optimization name: the plugin's answer, or the failure that asking it caused.
    answers: dict[str, Answer] = field(default_factory=dict)
    failures: dict[str, WorkerFailed] = field(default_factory=dict)
    #: The seconds that a step spends in each phase.
    phases: dict[str, float] = field(default_factory=dict)
    #: The seconds of a step that go to "page_faults" and to "padding", within its phases.
    wastes: dict[str, float] = field(default_factory=dict)
    #: The FLOPs of one rank's step, or None if they were not counted.
    flops: int | None = None
    #: The FLOP/s of large matrix products, by precision.
    matmul_rates: dict[str, float] = field(default_factory=dict)
    #: How long a later worker takes to start. A fork is quicker than the first start.
    restart_seconds: float = 0.0
    #: The number of warm-up steps before the steps that the numerics check compares.
    lead_steps: int = 1
    tokens_per_step: float = 0.0
    #: The peak memory of a normal baseline worker, once one has been timed.
    peak_bytes: int | None = None

    @property
    def precision(self) -> str:
        return self.statuses[0].precision

    def set_step_times(self, blocks: Sequence[TimedBlock], worker: TimedWorker) -> None:
        """Set the step time and its phases from these blocks."""
        steps = sum(block.steps for block in blocks)
        names = {name for block in blocks for name in block.phases}
        self.step_seconds = sum(block.seconds for block in blocks) / steps
        self.phases = {
            name: sum(block.phases.get(name, 0.0) for block in blocks) / steps for name in names
        }
        self.wastes = {}
        if worker.status.device == "cpu":  # a GPU works on while the host faults
            faulting = min(block.page_fault_seconds / block.steps for block in blocks)
            self.wastes["page_faults"] = faulting / (worker.status.threads or 1)
        if padded := sum(block.padded_tokens for block in blocks) * len(worker.statuses):
            passes = sum(self.phases.get(name, 0.0) for name in ("forward", "backward"))
            real = sum(block.tokens for block in blocks)
            self.wastes["padding"] = passes * max(0.0, 1 - real / padded)
        if worker.status.steps_per_epoch:
            self.phases[EPOCH_START] = worker.per_step(worker.epoch_start(first=True) or 0.0)

    def share_of_waste(self, plugin: PluginInfo) -> float:
        """Return the share of a step that the plugin should save, going by the measured wastes."""
        saved = sum(plugin.saves.get(name, 0.0) * spent for name, spent in self.wastes.items())
        return saved / self.step_seconds

    def has_same_setup(self, statuses: list[Status]) -> bool:
        """Whether these ranks have the baseline's devices, threads and loader workers."""

        def setup(ranks: list[Status]) -> list[object]:
            return [(rank.device, rank.threads, rank.loader_workers) for rank in ranks]

        return setup(statuses) == setup(self.statuses)

    def loader_barely_keeps_up(self, status: Status, step_seconds: float) -> bool:
        """Whether the loader workers in `status` would be busy for over half of such a step."""
        loading_seconds = self.phases.get("data", 0.0) * max(1, self.statuses[0].loader_workers)
        return loading_seconds > status.loader_workers * step_seconds / 2 > 0

    def answer(self, plugin: PluginInfo) -> Answer:
        return self.answers.get(plugin.name, Answer())

    def timed_choices(self, plugin: PluginInfo) -> list[str]:
        """Return the values among which timing should choose. Time cannot judge a memory saver."""
        return [] if plugin.choice or plugin.goal == "memory" else self.answer(plugin).choices

    def with_edits(self, plugins: list[PluginInfo]) -> list[PluginInfo]:
        """Return the plugins, each with any edits that it wrote for this particular training."""
        edited = []
        for plugin in plugins:
            if (edits := self.answer(plugin).edits) is not None:
                patch = [Edit(**fields) for fields in edits]  # type: ignore[arg-type]
                plugin = plugin.changed(edit=plugin.recipe, patch=patch)
            edited.append(plugin)
        return edited

    def computes_in(self, plugin: PluginInfo) -> str | None:
        """Return the precision that the plugin would compute in here, if it sets one."""
        choices = [plugin.choice, *self.answer(plugin).choices[:1]]
        return "fp16" if plugin.computes_in and "fp16" in choices else plugin.computes_in

    def needs_no_trial(self, plugin: PluginInfo) -> bool:
        """Whether the plugin is broken, unavailable or already on, so that it is not tried."""
        answer = self.answer(plugin)
        return bool(
            plugin.error or plugin.name in self.failures or answer.unavailable or answer.in_effect
        )

    def switches(self, plugin: PluginInfo) -> bool:
        """Whether the plugin can be timed by switching it on and off inside one process."""
        # Peak memory is measured more reliably in a separate process.
        return self.answer(plugin).switches and plugin.goal == "speed"

    def lets_others_switch(self, plugin: PluginInfo) -> bool:
        """Whether other plugins can still be switched on and off while this one stays on.

        A plugin may capture the step as it first finds it, as a CUDA graph does. Only for a
        built-in one do we know that it does not.
        """
        return plugin.is_built_in and not (plugin.slow_start or self.answer(plugin).takes_over)
