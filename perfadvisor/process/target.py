"""The coordinator's interface to the training that it runs: the built-in workload, or a script."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from perfadvisor.hooks import HostName
from perfadvisor.protocol import Fault, Message, Mode, Status


@dataclass
class Launch:
    """How to start one worker."""

    variables: dict[str, str]
    #: A command line, or a module of ours with a `main()`.
    program: list[str] | str
    #: The ranks to start, each in its own process. If it is empty, the program starts its own.
    ranks: Sequence[int] = field(default_factory=list)
    may_fork: bool = False
    #: The arguments for a script's fork server.
    fork_server: list[str] = field(default_factory=list)
    #: The variables that differ between workers. Unlike `variables`, they are set after the fork.
    own_variables: dict[str, str] = field(default_factory=dict)
    setup: Message | None = None
    copied_under: str = ""
    write_limit: int = 2**62
    training: int = 1
    #: Takes a fault's text and the output. Returns advice if the sandbox caused the fault.
    remedy: Callable[[str, str], str | None] = lambda fault, output: None
    #: This is set for a script, which may end or never step. See `script.target.why_no_step`.
    why_no_step: Callable[[Path, int | None], Fault | None] | None = None


class Target(Protocol):
    @property
    def kind(self) -> HostName: ...

    @property
    def steps_before_ready(self) -> int:
        """The number of steps that a worker has taken when it first reports."""

    def launch(self, folder: Path, mode: Mode) -> Launch: ...

    def plan_fork_server(self, statuses: list[Status]) -> bool:
        """Plan a fork server from the imports that a worker records. Return whether that worked.

        This is called with no `statuses` as the worker starts and, if that fails, again after its
        first step.
        """

    def finish_preloading(self) -> None:
        """Tell the fork server to stop importing."""

    def for_other_nodes(self) -> dict[str, Any]:
        """Return what the other nodes need to turn their own target into this one."""

    def settings(self) -> dict[str, Any]: ...

    def describe_placement(self, statuses: list[Status]) -> tuple[str, str | None]:
        """Return a description of where the ranks run, and their DDP backend."""

    def header(self, status: Status, with_baseline: bool = False) -> dict[str, str]: ...
