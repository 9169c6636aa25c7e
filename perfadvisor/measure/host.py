"""What the coordinator needs to know of the training that it measures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from perfadvisor.hooks import HostName
from perfadvisor.measure.cards import Card


@dataclass
class Launch:
    command: list[str]
    variables: dict[str, str]
    instructions: dict[str, Any]
    #: A module that can stand for `command` in a fork; see `template.py`.
    template: str | None = None
    #: For a command that may end, or never step: see `attach.host.why_no_step`.
    why_no_step: Callable[[Path, int | None], str | None] | None = None


class Host(Protocol):
    @property
    def name(self) -> HostName: ...

    @property
    def steps_before_ready(self) -> int:
        """Steps that a worker has taken when it first reports."""

    def launch(self, folder: Path, stack: Sequence[Card], checking: bool) -> Launch: ...

    def settings(self) -> dict[str, Any]: ...

    def describe_placement(self, statuses: list[dict[str, Any]]) -> tuple[str, str | None]:
        """Where the ranks run, in words, and their DDP backend."""

    def header(self, status: dict[str, Any]) -> dict[str, str]: ...
