"""What the coordinator needs to know of the training that it runs: the workload, or a script."""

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
    #: The ranks to start, a process for each. Without any, the program starts its own.
    ranks: Sequence[int] = field(default_factory=list)
    may_fork: bool = False
    #: For a command line that is forked: what its template is told, and each fork's own variables.
    fork_server: list[str] = field(default_factory=list)
    own_variables: dict[str, str] = field(default_factory=dict)
    setup: Message | None = None
    copied_under: str = ""
    write_limit: int = 2**62
    training: int = 1
    #: From a fault's text and the output: what to do about it, if it is the sandbox's doing.
    remedy: Callable[[str, str], str | None] = lambda fault, output: None
    #: For a command that may end, or never step: see `script.target.why_no_step`.
    why_no_step: Callable[[Path, int | None], Fault | None] | None = None


class Target(Protocol):
    @property
    def kind(self) -> HostName: ...

    @property
    def steps_before_ready(self) -> int:
        """Steps that a worker has taken when it first reports."""

    def launch(self, folder: Path, mode: Mode) -> Launch: ...

    def plan_fork_server(self, statuses: list[Status]) -> bool:
        """While a worker `notes_imports`. Returns whether a `forked` worker will be one.

        It is asked as the worker starts, with no `statuses`, and else after its first step.
        """

    def finish_preloading(self) -> None:
        """Its template is to import no more."""

    def for_other_nodes(self) -> dict[str, Any]:
        """What tells it from the target that each of them has made of its own command line."""

    def settings(self) -> dict[str, Any]: ...

    def describe_placement(self, statuses: list[Status]) -> tuple[str, str | None]:
        """Where the ranks run, in words, and their DDP backend."""

    def header(self, status: Status, with_baseline: bool = False) -> dict[str, str]: ...
