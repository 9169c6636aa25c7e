"""All that a running training has shown, and what of it the rules and the result get."""

import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perfadvisor.advisor.live import shares
from perfadvisor.advisor.live.costs import charge_to_lines, loading_in_workers
from perfadvisor.advisor.scaling import UnprofiledSteps
from perfadvisor.advisor.timeline import Timeline
from perfadvisor.findings import Cost, Profile, Where
from perfadvisor.measure.between_steps import ObservedRun, locator, split_time
from perfadvisor.protocol import Status, decode
from perfadvisor.results.advice import Memory
from perfadvisor.results.places import place
from perfadvisor.worker.process import usable_cores
from perfadvisor.worker.profiling.messages import LOADER_FILES, Facts, Lines, LoaderLines, Padding

_SITES = ("model", "optimizer", "loader", "forward", "zero_grad")


def _loading_step(cost: Cost) -> tuple[str, Where | None]:
    """Inside a library, the name of its transform or function says more than a line."""
    return cost.operator, None if cost.where.is_library else cost.where


@dataclass
class SwitchTrial:
    """What an optimization saved of the phases that it acts on, as shares of them."""

    likely: float
    most: float
    steps: int


@dataclass
class LiveProfile:
    """The lists have an entry for each rank, but for `loaders`."""

    traces: Path
    statuses: list[Status]
    watchings: list[ObservedRun]
    copied_under: str = ""
    lines: list[Lines] = field(default_factory=list)
    facts: list[Facts] = field(default_factory=list)
    loaders: list[LoaderLines] = field(default_factory=list)
    trials: dict[str, SwitchTrial] = field(default_factory=dict)
    #: The optimizations not to advise.
    ruled_out: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)

    def read_loaders(self, folder: Path) -> None:
        self.loaders = [decode(f.read_bytes(), LoaderLines) for f in folder.glob(LOADER_FILES)]

    def plain(self, timeline: Timeline) -> UnprofiledSteps | None:
        rank = int(re.sub(r"\D", "", timeline.source))
        watching = self.watchings[min(rank, len(self.watchings) - 1)]
        if not watching.laps:
            return None
        steps, stretches = watching.steps(), [each for each in watching.stretches if each.laps]
        names = dict.fromkeys(name for step in steps for name in step)
        return UnprofiledSteps(
            [1000 * sum(step.values()) for step in steps],
            {name: 1000 * statistics.fmean(s.get(name, 0.0) for s in steps) for name in names},
            # The median, since those of a validation are not a step's.
            statistics.median_low(each.page_faults / len(each.laps) for each in stretches),
            statistics.median_low(1000 * e.page_fault_seconds / len(e.laps) for e in stretches),
        )

    def node_of(self, rank: int) -> str:
        return self.statuses[min(rank, len(self.statuses) - 1)].node

    def _place(self, file: str, line: int) -> Where:
        return place(file.removeprefix(self.copied_under), line)

    def _sites(self, status: Status) -> dict[str, Where]:
        seen = status.script.of_kind(*_SITES) if status.script else []
        firsts = {each.kind: each.stack[0] for each in reversed(seen) if each.stack}
        return {kind: self._place(site.file, site.line) for kind, site in firsts.items()}

    def _live(self, profile: Profile, rank: int) -> dict[str, Any]:
        stretches, script = self.watchings[rank].stretches, self.statuses[rank].script
        counts = [name for name in vars(Padding()) if name != "source"]
        padding: dict[str, Any] = {
            name: sum(getattr(each.padding, name) for each in stretches) for name in counts
        }
        padding["source"] = max((each.padding.source for each in stretches), default="")
        synced = sum(each.synced_forwards for each in stretches)
        synced_a_step = synced / max(1, len(self.watchings[rank].laps))
        is_accumulating = script and len(script.of_kind("optimizer")) == 1
        reads = profile.live.get("host_read_places", ())
        here = [each for each in self.statuses if each.node == self.statuses[0].node]
        live: dict[str, Any] = {
            "padding": padding,
            "spare_cores": usable_cores() - sum(s.threads for s in here),
            "trials": {name: vars(trial) for name, trial in self.trials.items()},
            "reductions": min(synced_a_step, script.backwards_per_step)
            if script and is_accumulating
            else 0,
            "reads": [(self._place(file, line), how, count) for file, line, how, count in reads],
        }
        facts = self.facts[rank]
        breaks = [(self._place(site.file, site.line), why) for site, why in facts.graph_breaks]
        live |= {"graph_breaks": breaks, "data_parallel": facts.data_parallel}
        live["free_memory"] = facts.free_memory
        return live

    def add_to(self, profile: Profile) -> dict[str, Any]:
        rank, locate = min(profile.rank, len(self.statuses) - 1), locator(self.copied_under)
        # The first rank is the one that validates and saves, if only one does.
        is_script = self.statuses[0].script is not None
        whole_run = split_time(self.watchings[0], locate) if is_script else None
        profile.outside = whole_run.outside if whole_run else []
        profile.sites, live = self._sites(self.statuses[rank]), self._live(profile, rank)
        by_line = charge_to_lines(self.lines[rank], profile, locate)
        more: dict[str, Any] = {"whole_run": whole_run}
        if by_line:
            costs = profile.costs = by_line.costs
            profile.runs, live["checkpointed_bytes"] = by_line.runs, by_line.checkpointed
            has_workers = self.statuses[rank].loader_workers > 0
            profile.loading = (
                loading_in_workers(self.loaders, locate) if has_workers else by_line.loading
            )
            more |= {
                "lines": shares.shares(costs, lambda c: ("", c.where) if c.where.line else None),
                "modules": shares.shares(
                    costs, lambda c: (c.module, None) if c.module and c.phase != "data" else None
                ),
                "loading": shares.shares(profile.loading, _loading_step),
                "flame": shares.flame(costs),
            }
        facts = self.facts[rank]
        more["memory"] = Memory(
            weights=facts.weights,
            gradients=facts.gradients,
            optimizer=facts.optimizer_state,
            activations=by_line.activations if by_line else None,
        )
        profile.live = {**profile.live, **live}
        return more
