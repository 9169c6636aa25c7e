"""What the commands are told alike."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from perfadvisor.measure.budget import Budget
from perfadvisor.process.nodes import Nodes
from perfadvisor.process.scratch import Scratch
from perfadvisor.registry.catalog import Catalog, read_catalog
from perfadvisor.report.outputs import Outputs
from perfadvisor.workload.config import Config
from perfadvisor.workload.request import WorkloadOptions


@dataclass
class Job:
    request: WorkloadOptions
    outputs: Outputs
    budget: Budget
    #: The user's own training. Without one, it is the built-in workload.
    command: list[str] = field(default_factory=list)
    opt: list[str] | None = None
    plugins: list[Path] = field(default_factory=list)
    timeout: float | None = None
    one_at_a_time: bool = False
    allow_unprotected: bool = False
    allow_network: bool = False
    no_network: bool = False
    write_limit: float | None = None
    patch: Path | None = None
    tries: list[str] = field(default_factory=list)
    try_env: list[str] = field(default_factory=list)
    #: Which of the script's trainings to measure, and the user's word on the length of its run.
    training: int | None = None
    total_steps: int | None = None
    is_on_several_nodes: bool = False
    #: On the first of them, the others.
    nodes: Nodes | None = None
    #: Closed when the command ends, however it does.
    closing: ExitStack = field(default_factory=ExitStack)

    @cached_property
    def config(self) -> Config:
        return self.request.read()

    def catalog(self, scratch: Scratch) -> Catalog:
        found = read_catalog(scratch, self.plugins, self.config.plugins)
        found.plugins = [c.within("script" if self.command else "workload") for c in found.plugins]
        return found

    @property
    def names(self) -> list[str] | None:
        """--opt wins over the config. None if neither names any."""
        return (self.config.optimizations() or None) if self.opt is None else self.opt

    @property
    def picking_flags(self) -> list[str]:
        """For another command that measures one training."""
        return ["--training", str(self.training)] if self.training else []

    @property
    def same_training(self) -> list[str]:
        """The words that give another command this training."""
        return self.request.flags() + (["--", *self.command] if self.command else [])
