"""Options shared by all commands."""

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
    #: The user's training command. If it is empty, the built-in workload runs.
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
    #: Which of the script's trainings to measure (--training).
    training: int | None = None
    #: The length of the script's run, as the user gave it (--total-steps).
    total_steps: int | None = None
    #: The limit of --max-memory, in GiB.
    max_memory: float | None = None
    is_on_several_nodes: bool = False
    #: The connections to the other nodes. Only the first node has them.
    nodes: Nodes | None = None
    #: This is closed when the command ends, even if it fails.
    closing: ExitStack = field(default_factory=ExitStack)

    @cached_property
    def config(self) -> Config:
        return self.request.read()

    def catalog(self, scratch: Scratch) -> Catalog:
        catalog = read_catalog(scratch, self.plugins, self.config.plugins)
        catalog.plugins = [
            plugin.within("script" if self.command else "workload") for plugin in catalog.plugins
        ]
        return catalog

    @property
    def names(self) -> list[str] | None:
        """The optimizations named by --opt, or else by the config. None if neither names any."""
        return (self.config.optimizations() or None) if self.opt is None else self.opt

    @property
    def training_flags(self) -> list[str]:
        """The flags that make another command measure the same one of the script's trainings."""
        return ["--training", str(self.training)] if self.training else []

    @property
    def target_arguments(self) -> list[str]:
        """The arguments that make another command run the same workload or script."""
        return self.request.flags() + (["--", *self.command] if self.command else [])
