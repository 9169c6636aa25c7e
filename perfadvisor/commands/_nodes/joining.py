"""Makes a command the first of its nodes, or has it serve the first until that is done."""

import base64
import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from perfadvisor.commands._job import Job
from perfadvisor.commands._nodes.meeting import Meeting
from perfadvisor.commands._nodes.membership import find_membership
from perfadvisor.commands._setup import protected_script
from perfadvisor.errors import BadInput, Failure
from perfadvisor.masking import masked
from perfadvisor.process.link import Link, Message, NodeLost
from perfadvisor.process.nodes import Nodes
from perfadvisor.process.relay import Relay
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.target import Target
from perfadvisor.workload.config import Config
from perfadvisor.workload.target import WorkloadTarget

Command = Sequence[str]


def own_command(sent: Command, theirs: Sequence[Command], ours: Sequence[Command]) -> list[str]:
    """`sent` is one of the first node's commands, perhaps with other arguments for its script."""
    for first, own in zip(theirs, ours, strict=True):
        if list(sent) == list(first):
            return list(own)
    for first, own in zip(theirs, ours, strict=True):
        while first and own and first[-1] == own[-1]:
            first, own = first[:-1], own[:-1]
        for at in range(len(sent) + 1):
            if list(sent[at : at + len(first)]) == list(first):
                return [*sent[:at], *own, *sent[at + len(first) :]]
    raise BadInput("the nodes' commands differ in the script's own arguments. Make those the same.")


class _Targets:
    """Each of the first node's, made from this node's own files and flags."""

    def __init__(
        self, job: Job, scratch: Scratch, theirs: list[Command], ours: list[Command]
    ) -> None:
        self._scratch, self._commands = scratch, (theirs, ours)
        catalog = job.catalog(scratch)
        if ours[0]:
            self._script = protected_script(
                job, [c for c in catalog.plugins if not c.error], scratch
            )
        else:
            self._workload = WorkloadTarget.prepare(
                job.config, catalog.machine, scratch.folder, is_shared=True
            )

    def __call__(self, sent: Message) -> Target | None:
        if "command" not in sent:
            target = self._workload.spread(sent["ranks"])
            target.config, target.time_waiting = Config(**sent["config"]), sent["time_waiting"]
            return target if target.placement.own_ranks else None
        folder, copies = self._scratch.new_folder(), dict[str, str]()
        for number, (path, content) in enumerate(sent["files"].items()):
            copies[path] = str(folder / str(number))
            Path(copies[path]).write_bytes(base64.b64decode(content))
        command = own_command(sent["command"], *self._commands)
        self._script.network.is_wanted = sent["wants_network"]
        return dataclasses.replace(self._script, command=command, replacements=copies)


def _serve(job: Job, link: Link, commands: list[Command]) -> None:
    try:
        with link.connection.makefile("rb", 0) as lines:
            welcome = json.loads(lines.readline())
    except (OSError, ValueError):
        raise BadInput(f"{link.name} has this node already. Give each its own rank.") from None
    print(f"This is {welcome['name']}; {link.name} prints the result.", file=sys.stderr)
    with contextlib.closing(link), Scratch() as scratch:
        try:
            targets = _Targets(job, scratch, welcome["commands"], commands)
            ending = Relay(link, scratch, welcome["name"], welcome["folder"], targets).serve()
        except Failure as failure:
            with contextlib.suppress(NodeLost):
                link.send("failed", text=str(failure))
            raise
    if ending["text"]:
        print(f"perfadvisor: {link.name} says: {ending['text']}", file=sys.stderr)
    raise SystemExit(ending["code"])


@contextlib.contextmanager
def _leading(nodes: Nodes) -> Iterator[Nodes]:
    code, text = 1, "it failed"
    try:
        yield nodes
        code, text = 0, ""
    except Failure as failure:
        code, text = failure.exit_code, masked(str(failure))
        raise
    except SystemExit as end:
        code = end.code if isinstance(end.code, int) else 1
        text = "it was interrupted." if code > 128 else ""
        raise
    finally:
        nodes.end(code, text)


def join(job: Job, kind: str, *commands: Command) -> None:
    """Returns on one machine, and on the first of several. `commands` are all that it may run."""
    every = list(commands or [job.command])
    if (member := find_membership(every[0])) is None:
        return
    job.is_on_several_nodes = True
    meeting = Meeting(member, kind, job.timeout)
    if (listener := meeting.listener()) is None:
        _serve(job, meeting.join(), every)
        return
    with listener:
        nodes = meeting.gather(listener, {"commands": every, "folder": str(Path.cwd())})
    job.nodes = job.closing.enter_context(_leading(nodes))
