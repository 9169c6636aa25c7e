"""Joins a multi-node job. The first node leads, and the others run workers for it."""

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


def own_command(
    sent: Command, first_node_commands: Sequence[Command], local_commands: Sequence[Command]
) -> list[str]:
    """Translate a command that the first node sent into this node's version of it.

    `sent` is one of the first node's commands, possibly with different script arguments.
    """
    for first, local in zip(first_node_commands, local_commands, strict=True):
        if list(sent) == list(first):
            return list(local)
    for first, local in zip(first_node_commands, local_commands, strict=True):
        # Strip the common ending. What remains is the part that differs between the nodes.
        while first and local and first[-1] == local[-1]:
            first, local = first[:-1], local[:-1]
        for start in range(len(sent) + 1):
            if list(sent[start : start + len(first)]) == list(first):
                return [*sent[:start], *local, *sent[start + len(first) :]]
    raise BadInput("the nodes pass different arguments to the script. Make them the same.")


class _Targets:
    """Rebuilds each target that the first node sends, from this node's files and flags."""

    def __init__(
        self,
        job: Job,
        scratch: Scratch,
        first_node_commands: list[Command],
        local_commands: list[Command],
    ) -> None:
        self._scratch, self._commands = scratch, (first_node_commands, local_commands)
        catalog = job.catalog(scratch)
        if local_commands[0]:
            self._script = protected_script(
                job, [plugin for plugin in catalog.plugins if not plugin.error], scratch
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
    """Run workers for the first node until it finishes, and then exit with its exit code."""
    try:
        with link.connection.makefile("rb", 0) as lines:
            welcome = json.loads(lines.readline())
    except (OSError, ValueError):
        raise BadInput(
            f"{link.name} already has a node with this rank. Give each node its own rank."
        ) from None
    print(f"This is {welcome['name']}; {link.name} prints the result.", file=sys.stderr)
    with contextlib.closing(link), Scratch() as scratch:
        try:
            targets = _Targets(job, scratch, welcome["commands"], commands)
            ending = Relay(link, scratch, welcome["name"], welcome["folder"], targets).serve()
        except Failure as failure:
            # If the first node is gone, this failure is still reported here.
            with contextlib.suppress(NodeLost):
                link.send("failed", text=str(failure))
            raise
    if ending["text"]:
        print(f"perfadvisor: {link.name} says: {ending['text']}", file=sys.stderr)
    raise SystemExit(ending["code"])


@contextlib.contextmanager
def _leading(nodes: Nodes) -> Iterator[Nodes]:
    """Tell the other nodes how the command ended, so that they exit with the same code."""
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
    """Connect to the job's other nodes, if there are any.

    It returns on a single machine and on the first node. Any other node serves the first and then
    exits. `commands` lists every command that the job may run.
    """
    all_commands = list(commands or [job.command])
    if (member := find_membership(all_commands[0])) is None:
        return
    job.is_on_several_nodes = True
    meeting = Meeting(member, kind, job.timeout)
    if (listener := meeting.listener()) is None:
        _serve(job, meeting.join(), all_commands)
        return
    with listener:
        nodes = meeting.gather(listener, {"commands": all_commands, "folder": str(Path.cwd())})
    job.nodes = job.closing.enter_context(_leading(nodes))
