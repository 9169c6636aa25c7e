"""Runs on every node but the first: starts ranks when told to, and forwards their messages."""

import base64
import contextlib
import dataclasses
import json
import selectors
import signal
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from perfadvisor import protocol
from perfadvisor.process.launcher import Part, Processes
from perfadvisor.process.link import Link, Message
from perfadvisor.process.ranks import Ranks
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.target import Target
from perfadvisor.results.plugin_info import read_plugin_info
from perfadvisor.worker.faults import write_fault

_POLL_SECONDS = 0.2


@dataclasses.dataclass
class _Worker:
    number: int
    processes: Processes
    ranks: Ranks
    #: The folder where its ranks write traces, which are then sent to the first node.
    traces: Path | None = None
    #: The size and modification time of each file when it was last sent.
    sent: dict[Path, tuple[int, int]] = dataclasses.field(default_factory=dict)
    has_ended: bool = False


class Relay:
    def __init__(
        self,
        link: Link,
        scratch: Scratch,
        own_name: str,
        first_folder: str,
        make_target: Callable[[Message], Target | None],
    ) -> None:
        """`first_folder` is where the first node's command was started."""
        self._link, self._scratch, self._name = link, scratch, own_name
        self._make_target = make_target
        self._workers: dict[int, _Worker] = {}
        # This folder stands in for the first node's scratch space, whose paths appear in requests.
        self._mirror = scratch.new_folder()
        self._first_node_paths = {"folder": first_folder, "scratch": ""}
        self._selector = selectors.DefaultSelector()
        self._selector.register(link.connection, selectors.EVENT_READ, self._handle_messages)
        self._ending: Message | None = None

    def serve(self) -> Message:
        """Follow the first node's orders, and return its message about how the command ended."""
        next_report = 0.0
        with self._selector:
            while self._ending is None:
                for key, _ in self._selector.select(_POLL_SECONDS):
                    if key.fd in self._selector.get_map():  # its worker may just have been closed
                        key.data()
                if self._ending is None and time.monotonic() > next_report:
                    next_report = time.monotonic() + _POLL_SECONDS
                    for worker in self._workers.values():
                        self._report(worker)
        return self._ending

    def _translated(self, text: str, to_first: bool = False) -> str:
        """Rewrite the first node's paths in a JSON text as this node's, or the other way round."""
        pairs = (
            (self._first_node_paths["scratch"], self._mirror),
            (self._first_node_paths["folder"], Path.cwd()),
        )
        for pair in pairs:
            old, new = (json.dumps(f"{path}/")[:-1] for path in (pair[::-1] if to_first else pair))
            text = text.replace(old, new)
        return text

    def _handle_messages(self) -> None:
        for message in self._link.receive():
            kind, worker = message["kind"], self._workers.get(message.get("worker", -1))
            if kind == "end":
                self._ending = message
            elif kind == "start":
                self._first_node_paths["scratch"] = message["scratch"]
                as_typed = {key: message[key] for key in message.keys() & {"command"}}
                self._start(json.loads(self._translated(json.dumps(message))) | as_typed)
            elif kind == "close":
                self._close(message["worker"])
            elif worker and kind == "ask":
                self._ask(worker, self._translated(message["request"]))
            elif worker and kind == "freeze":
                worker.ranks.signal(signal.SIGSTOP)
            elif worker and kind == "explain":
                fault = worker.processes.where_it_hangs()
                if fault and fault.is_fatal:
                    write_fault(fault, worker.processes.folder)

    def _start(self, message: Message) -> None:
        if (target := self._make_target(message)) is None:
            return
        number, folder = message["worker"], self._scratch.new_folder()
        ranks = Ranks(folder, self._selector, partial(self._forward, number))
        stack = list(map(read_plugin_info, message["stack"]))
        mode = protocol.decode(message["mode"].encode(), protocol.Mode)
        address = ranks.address if message["is_asked"] else None
        part = Part(self._name, message["port"])
        processes = Processes(self._scratch, target, stack, mode, address, part)
        self._workers[number] = _Worker(number, processes, ranks)

    def _ask(self, worker: _Worker, text: str) -> None:
        request = json.loads(text)
        folder = request.get("trace_into") or request.get("folder")
        if folder:
            Path(folder).mkdir(parents=True, exist_ok=True)
        # The records of a numerics check stay on this node.
        worker.traces = Path(folder) if folder and "record" not in request else None
        worker.ranks.send(text.encode())

    def _forward(self, number: int, rank: int, line: bytes) -> None:
        worker = self._workers[number]
        if worker.traces:
            for file in worker.traces.iterdir():
                if file.suffix != ".tmp":  # a .tmp file is a trace that another rank still writes
                    self._send_if_new(worker, file, f"../{file.relative_to(self._mirror)}")
        text = self._translated(line.decode(), to_first=True)
        self._link.send("line", worker=number, rank=rank, line=text)

    def _send(self, worker: _Worker, path: str, content: bytes, appends: bool = False) -> None:
        text = base64.b64encode(content).decode()
        self._link.send("file", worker=worker.number, path=path, content=text, appends=appends)

    def _send_if_new(self, worker: _Worker, file: Path, path: str) -> None:
        size, modified_ns = worker.sent.get(file, (0, 0))
        if (info := file.stat()).st_mtime_ns == modified_ns and info.st_size == size:
            return
        appends = file.name.startswith(protocol.CURVE_FILE)
        with file.open("rb") as opened:
            start = opened.seek(size if appends else 0)
            content = opened.read()
        worker.sent[file] = start + len(content), info.st_mtime_ns
        if file.name.startswith("fault-"):
            fault = protocol.decode(content, protocol.Fault)
            content = protocol.encode(dataclasses.replace(fault, node=self._name))
        self._send(worker, path, content, appends)

    def _report(self, worker: _Worker) -> None:
        """Send the worker's new faults, heartbeat and losses, and finally its log and code."""
        processes = worker.processes
        if fault := processes.write_limit_fault():
            write_fault(fault, processes.folder)
            processes.kill()
        codes: list[Any] = processes.exit_codes()
        for pattern in (protocol.HEARTBEAT_FILE, "fault-*", f"{protocol.CURVE_FILE}-*"):
            for file in processes.folder.glob(pattern):
                with contextlib.suppress(FileNotFoundError):  # it was removed after the listing
                    self._send_if_new(worker, file, file.name)
        if not worker.has_ended and (any(codes) or None not in codes):
            worker.has_ended = True
            self._send(worker, f"log of {self._name}", processes.output().encode())
            self._link.send("exit", worker=worker.number, code=next(filter(None, codes), 0))

    def _close(self, number: int) -> None:
        if worker := self._workers.pop(number, None):
            worker.ranks.close()
            worker.processes.close()
        self._link.send("closed", worker=number)
