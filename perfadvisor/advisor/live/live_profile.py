"""Holds what was recorded of a running training, and passes it to the rules and the result."""

import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perfadvisor.advisor.live import shares
from perfadvisor.advisor.live.costs import charge_to_lines, loading_in_workers
from perfadvisor.advisor.live.growth import Growth
from perfadvisor.advisor.scaling import UnprofiledSteps
from perfadvisor.advisor.timeline import Timeline
from perfadvisor.findings import Cost, Profile, Where
from perfadvisor.measure.between_steps import ObservedRun, locator, split_time
from perfadvisor.protocol import Status, decode
from perfadvisor.results.memory import Memory
from perfadvisor.results.places import place
from perfadvisor.worker.process import usable_cores
from perfadvisor.worker.profiling.messages import (
    LOADER_FILES,
    Facts,
    Inspection,
    Lines,
    LoaderLines,
    Padding,
)

_SITES = ("model", "optimizer", "loader", "forward", "zero_grad")


def _loading_step(cost: Cost) -> tuple[str, Where | None]:
    """Group a loading cost. In a library, the transform or function says more than the line."""
    return cost.operator, None if cost.where.is_library else cost.where


@dataclass
class SwitchTrial:
    """The share of the forward and backward passes that an optimization saved in a short trial."""

    likely: float
    most: float
    steps: int


@dataclass
class LiveProfile:
    """`statuses`, `observed_runs`, `lines` and `facts` have one entry for each rank."""

    traces: Path
    statuses: list[Status]
    observed_runs: list[ObservedRun]
    copied_under: str = ""
    lines: list[Lines] = field(default_factory=list)
    facts: list[Facts] = field(default_factory=list)
    loaders: list[LoaderLines] = field(default_factory=list)
    inspection: Inspection = field(default_factory=Inspection)
    growth: Growth | None = None
    #: The figures of a memory run, if there was one.
    memory: Memory | None = None
    #: On a GPU, the steps from before the first trace. CUPTI stays attached, and slows later ones.
    before_tracing: list[ObservedRun] = field(default_factory=list)
    trials: dict[str, SwitchTrial] = field(default_factory=dict)
    #: The optimizations not to advise.
    ruled_out: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)

    def read_loaders(self, folder: Path) -> None:
        self.loaders = [decode(f.read_bytes(), LoaderLines) for f in folder.glob(LOADER_FILES)]

    def unprofiled_steps(self, timeline: Timeline) -> UnprofiledSteps | None:
        rank = int(re.sub(r"\D", "", timeline.source))
        runs = self.before_tracing or self.observed_runs
        observed = runs[min(rank, len(runs) - 1)]
        if not observed.laps:
            return None
        steps = observed.steps()
        stretches = [stretch for stretch in observed.stretches if stretch.laps]
        names = dict.fromkeys(name for step in steps for name in step)
        return UnprofiledSteps(
            [1000 * sum(step.values()) for step in steps],
            {name: 1000 * statistics.fmean(s.get(name, 0.0) for s in steps) for name in names},
            # The median keeps a validation's page faults from being charged to the steps.
            statistics.median_low(stretch.page_faults / len(stretch.laps) for stretch in stretches),
            statistics.median_low(
                1000 * stretch.page_fault_seconds / len(stretch.laps) for stretch in stretches
            ),
        )

    def node_of(self, rank: int) -> str:
        return self.statuses[min(rank, len(self.statuses) - 1)].node

    def _place(self, file: str, line: int) -> Where:
        return place(file.removeprefix(self.copied_under), line)

    def _sites(self, status: Status) -> dict[str, Where]:
        calls = status.script.of_kind(*_SITES) if status.script else []
        firsts = {call.kind: call.stack[0] for call in reversed(calls) if call.stack}
        return {kind: self._place(site.file, site.line) for kind, site in firsts.items()}

    def _live_fields(self, profile: Profile, rank: int) -> dict[str, Any]:
        """Return the entries that the rules read from `Profile.live`."""
        stretches, script = self.observed_runs[rank].stretches, self.statuses[rank].script
        counts = [name for name in vars(Padding()) if name != "source"]
        padding: dict[str, Any] = {
            name: sum(getattr(stretch.padding, name) for stretch in stretches) for name in counts
        }
        padding["source"] = max((stretch.padding.source for stretch in stretches), default="")
        synced = sum(stretch.synced_forwards for stretch in stretches)
        synced_per_step = synced / max(1, len(self.observed_runs[rank].laps))
        is_accumulating = script and len(script.of_kind("optimizer")) == 1
        reads = profile.live.get("host_read_places", ())
        on_first_node = [status for status in self.statuses if status.node == self.statuses[0].node]
        live: dict[str, Any] = {
            "padding": padding,
            "spare_cores": usable_cores() - sum(s.threads for s in on_first_node),
            "trials": {name: vars(trial) for name, trial in self.trials.items()},
            "reductions": min(synced_per_step, script.backwards_per_step)
            if script and is_accumulating
            else 0,
            "reads": [(self._place(file, line), how, count) for file, line, how, count in reads],
        }
        facts = self.facts[rank]
        breaks = [(self._place(site.file, site.line), why) for site, why in facts.graph_breaks]
        live |= {"graph_breaks": breaks, "data_parallel": facts.data_parallel}
        live |= {"free_memory": facts.free_memory, "inspection": self.inspection}
        live |= {"memory": self.memory, "ruled_out": self.ruled_out}
        observed = self.observed_runs[rank]
        for stretch in filter(None, [*stretches, observed.after_epoch]):
            if frame := stretch.validates_with_gradients:
                live["validation_line"] = locator(self.copied_under)(frame)
        if self.growth:
            live["growth"] = locator(self.copied_under)(self.growth.line), self.growth
        return live

    def add_to(self, profile: Profile) -> dict[str, Any]:
        """Add the live data to `profile`, and return more fields for the result."""
        rank, locate = min(profile.rank, len(self.statuses) - 1), locator(self.copied_under)
        # If only one rank validates and saves, it is the first.
        is_script = self.statuses[0].script is not None
        time_split = split_time(self.observed_runs[0], locate) if is_script else None
        profile.outside = time_split.outside if time_split else []
        profile.sites, live = self._sites(self.statuses[rank]), self._live_fields(profile, rank)
        by_line = charge_to_lines(self.lines[rank], profile, locate)
        extra_fields: dict[str, Any] = {"whole_run": time_split}
        if by_line:
            costs = profile.costs = by_line.costs
            profile.runs, live["checkpointed_bytes"] = by_line.runs, by_line.checkpointed
            has_workers = self.statuses[rank].loader_workers > 0
            profile.loading = (
                loading_in_workers(self.loaders, locate) if has_workers else by_line.loading
            )
            extra_fields |= {
                "lines": shares.shares(costs, lambda c: ("", c.where) if c.where.line else None),
                "modules": shares.shares(
                    costs, lambda c: (c.module, None) if c.module and c.phase != "data" else None
                ),
                "loading": shares.shares(profile.loading, _loading_step),
                "flame": shares.flame(costs),
            }
        facts = self.facts[rank]
        extra_fields["memory"] = self.memory or Memory(
            weights=facts.weights,
            gradients=facts.gradients,
            optimizer=facts.optimizer_state,
            activations=by_line.activations if by_line else None,
        )
        profile.live = {**profile.live, **live}
        return extra_fields
