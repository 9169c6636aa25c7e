"""Starts the processes of one worker, and finds out which of them is to blame when one ends."""

import contextlib
import dataclasses
import getpass
import itertools
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from perfadvisor import protocol
from perfadvisor.process import hanging
from perfadvisor.process.keeper import remove_tree
from perfadvisor.process.nodes import Parts
from perfadvisor.process.scratch import Kept, Scratch, entry_command
from perfadvisor.process.target import Launch, Target
from perfadvisor.protocol import Fault, Instructions, Mode
from perfadvisor.results.plugin_info import PluginInfo, stack_label, tried
from perfadvisor.worker.faults import exit_fault, read_faults
from perfadvisor.worker.process import free_port

#: A rank that lost its peer may end a moment before the peer's own end is seen.
_PEERS_END_SECONDS, _EXPLAINING_SECONDS = 1, 2
#: Of a longer log, half of this is kept from its start and half from its end.
_MOST_LOG_BYTES = 2**28


@dataclass(frozen=True)
class Part:
    """Of a worker that spans several nodes: this node's name, and the port where they meet."""

    node: str = ""
    port: int = 0


def instruct(
    folder: Path,
    launch: Launch,
    stack: Sequence[PluginInfo],
    mode: Mode,
    address: str | None = None,
    part: Part | None = None,
) -> None:
    specs, label, part = [plugin.spec for plugin in stack], stack_label(stack), part or Part()
    instructions = Instructions(
        label, specs, mode, address, launch.copied_under, launch.setup, part.node, part.port
    )
    instructions.write_limit, instructions.training = launch.write_limit, launch.training
    (folder / protocol.INSTRUCTIONS_FILE).write_bytes(protocol.encode(instructions))


def _variables(scratch: Scratch, launch: Launch) -> dict[str, str]:
    shared = {
        # Shared, so that only the first worker of a stack compiles it in full.
        "TORCHINDUCTOR_CACHE_DIR": str(scratch.folder / "inductor"),
        **os.environ,
        "PYTHONUNBUFFERED": "1",
        # It would take a frozen rank for one whose watchdog hangs. We notice hangs ourselves.
        "TORCH_NCCL_ENABLE_MONITORING": "0",
        **launch.variables,
    }
    if shared.get("OMP_WAIT_POLICY", "").upper() == "ACTIVE":
        del shared["OMP_WAIT_POLICY"]  # idle threads would spin
    return shared


def _command(launch: Launch) -> list[str]:
    return entry_command(launch.program) if isinstance(launch.program, str) else launch.program


def start_fork_server(scratch: Scratch, target: Target) -> None:
    """Ahead of its first fork, so that it imports meanwhile."""
    launch = target.launch(scratch.new_folder(), Mode(forked=True))
    scratch.fork_server(_command(launch), _variables(scratch, launch), launch.fork_server)


def too_much_written(limit: int) -> str:
    return (
        f"it wrote over {limit / 2**30:.3g} GiB, which is the limit for one measuring run. Have it "
        "save less often while it is measured, or raise --write-limit"
    )


def _bytes_in(folder: Path, changed_since: float) -> int:
    total = 0
    for inside, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                about = Path(inside, name).lstat()
                total += 512 * about.st_blocks * (about.st_mtime >= changed_since)
    return total


class Processes:
    """One tree of processes for each rank that we start, or one for a script."""

    def __init__(
        self,
        scratch: Scratch,
        target: Target,
        stack: Sequence[PluginInfo],
        mode: Mode,
        address: str | None = None,
        part: Part | None = None,
    ) -> None:
        self.folder = scratch.new_folder()
        self.parts: Parts | None = None
        self._script: psutil.Process | None = None
        self._most_free, self._began = shutil.disk_usage(self.folder).free, time.time()
        if scratch.nodes:
            part = Part(scratch.nodes.own_name, free_port())
            self.parts = scratch.nodes.start(
                self.folder,
                **target.for_other_nodes(),
                stack=list(map(dataclasses.asdict, stack)),
                mode=protocol.encode(mode).decode(),
                is_asked=address is not None,
                port=part.port,
            )
        self.launch = launch = target.launch(self.folder, mode)
        self._least_shared = shutil.disk_usage("/dev/shm").used if launch.copied_under else 0
        arguments, variables = tried(stack)
        launch.variables = variables | launch.variables
        if isinstance(launch.program, list):
            launch.program = [*launch.program, *arguments]
        instruct(self.folder, launch, stack, mode, address, part)
        shared = _variables(scratch, launch)
        if part:  # each worker has a store of its own, and not that of a torchrun around us
            shared.pop("TORCHELASTIC_USE_AGENT_STORE", None)
        # Inductor keeps its precompiled header, seconds of work, under TMPDIR and nowhere else.
        with contextlib.suppress(KeyError, OSError):
            (cache := scratch.folder / "inductor").mkdir(exist_ok=True)
            (self.folder / f"torchinductor_{getpass.getuser()}").symlink_to(cache)
        self.trees: dict[int | None, Kept] = {}
        with (self.folder / "log").open("ab") as log:
            output = sys.stderr.fileno() if mode.show_output else log.fileno()
            for rank in launch.ranks or (None,):
                own = {protocol.FOLDER_VARIABLE: str(self.folder), "TMPDIR": str(self.folder)}
                own |= launch.own_variables
                if rank is not None:
                    own["RANK"] = str(rank)
                if launch.may_fork:
                    fork_server = scratch.fork_server(_command(launch), shared, launch.fork_server)
                    tree = scratch.fork(fork_server, own, output)
                else:
                    tree = scratch.start(_command(launch), shared | own, output)
                self.trees[rank] = tree

    def exit_codes(self) -> list[int | None]:
        """Those here, and then one for each other node."""
        if self.parts:
            self.parts.nodes.listen()
        elsewhere = self.parts.exit_codes.values() if self.parts else ()
        return [*(tree.exit_code() for tree in self.trees.values()), *elsewhere]

    def has_ended(self, how_many: Callable[..., bool] = any, wait_seconds: float = 0) -> bool:
        """Whether `any` or `all` of the trees have."""
        deadline = time.monotonic() + wait_seconds
        while not (ended := how_many(code is not None for code in self.exit_codes())):
            if time.monotonic() >= deadline:
                break
            time.sleep(0.02)
        return ended

    def fault(self) -> Fault:
        """A rank that died without a word is the cause; the others only lost their peer."""
        self.has_ended(all, _PEERS_END_SECONDS)
        codes = dict(zip(self.trees, self.exit_codes(), strict=False))
        faults = read_faults(self.folder)
        for rank, code in codes.items() if len(codes) > 1 else ():
            if code and all(fault.rank != rank for fault in faults):
                return exit_fault(f"rank {rank}", code)
        for node, code in self.parts.exit_codes.items() if self.parts else ():
            has_cause = any(each.node == node or each.kind != "lost_peer" for each in faults)
            if code and not has_cause:
                return exit_fault(f"the process on {node}", code)
        ended = [exit_fault("the process", code) for code in codes.values() if code is not None]
        return [*faults, *ended, Fault("exited", "the process lost one of its ranks")][0]

    def _all(self) -> Iterator[psutil.Process]:
        for tree in self.trees.values():
            with contextlib.suppress(psutil.Error):
                keeper = psutil.Process(tree.pid)
                yield from [keeper, *keeper.children(recursive=True)]

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self._all():
            with contextlib.suppress(psutil.Error):
                total += sum(process.cpu_times()[:4])
        return total

    def _bytes_written(self) -> int:
        total = 0
        for process in self._all():
            with contextlib.suppress(psutil.Error, AttributeError):  # a kernel that does not count
                total += process.io_counters().write_bytes
        return total

    def where_it_hangs(self) -> Fault | None:
        if self.parts:
            self.parts.tell("explain")
        found = hanging.where_it_hangs(self._all(), self.folder)
        if self.parts:
            self.has_ended(wait_seconds=_EXPLAINING_SECONDS)
        return found

    def _bytes_in_shared_memory(self) -> int:
        """In the files of /dev/shm, as the script sees it. A loader's batches have no names."""
        if self.launch.why_no_step is None:
            return 0
        if self._script is None:
            self._script = next(itertools.islice(self._all(), 1, None), None)
        if self._script is None:
            return 0
        folder = Path(f"/proc/{self._script.pid}/root/dev/shm")
        try:
            used = shutil.disk_usage(folder).used
        except OSError:  # it has ended
            return 0
        # A layer of its own starts empty. Adding files up is slow, so that waits until it matters.
        self._least_shared = min(self._least_shared, used)
        grown = used - self._least_shared
        is_much = grown > self.launch.write_limit / 4
        return min(grown, _bytes_in(folder, self._began)) if is_much else 0

    def written_too_much(self) -> Fault | None:
        """Adding its files up is slow, so that waits until the disk has lost as much."""
        limit = self.launch.write_limit - self._bytes_in_shared_memory()
        free = shutil.disk_usage(self.folder).free
        self._most_free = max(self._most_free, free)
        if (lost := self._most_free - free) <= limit / 2:
            return None
        if self.launch.copied_under:  # the copies keep their times
            written = _bytes_in(self.folder, self._began)
        else:  # a file has no name while it is copied into the layer, or if it is a temporary one
            written = max(_bytes_in(self.folder, 0), min(lost, self._bytes_written()))
        if written <= limit:
            return None
        self._most_free = free
        return Fault("error", too_much_written(self.launch.write_limit))

    def kill(self) -> None:
        for tree in self.trees.values():
            tree.kill()

    def output(self) -> str:
        parts = []
        for path in [*sorted(self.folder.glob("log of *")), self.folder / "log"]:
            with contextlib.suppress(OSError), path.open("rb") as log:
                parts += [f"--- the {path.name} ---"] * bool(self.parts)
                if (excess := path.stat().st_size - _MOST_LOG_BYTES) > 0:
                    parts.append(log.read(_MOST_LOG_BYTES // 2).decode(errors="replace"))
                    parts.append(f"--- {excess:,} bytes are left out ---")
                    log.seek(excess, os.SEEK_CUR)
                parts.append(log.read().decode(errors="replace"))
        return "\n".join(parts)

    def close(self) -> None:
        self.kill()
        if self.parts:
            self.parts.close()
        remove_tree(str(self.folder))
