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
from perfadvisor.process.nodes import RemoteParts
from perfadvisor.process.scratch import ProcessTree, Scratch, entry_command
from perfadvisor.process.target import Launch, Target
from perfadvisor.protocol import Fault, Instructions, Mode
from perfadvisor.results.plugin_info import PluginInfo, stack_label, tried
from perfadvisor.worker.faults import exit_fault, read_faults
from perfadvisor.worker.process import free_port

#: A rank that lost its peer may exit a moment before the peer's own exit is seen.
_PEERS_END_SECONDS = 1
#: How long the other nodes get to report where they hang.
_EXPLAINING_SECONDS = 2
#: A longer log is cut in the middle.
_MAX_LOG_BYTES = 2**28


@dataclass(frozen=True)
class Part:
    """This node's share of a worker that spans several nodes: its name and the rendezvous port."""

    node: str = ""
    port: int = 0


def write_instructions(
    folder: Path,
    launch: Launch,
    stack: Sequence[PluginInfo],
    mode: Mode,
    address: str | None = None,
    part: Part | None = None,
) -> None:
    """Write the instructions file that the worker reads when it starts."""
    specs = [plugin.spec for plugin in stack]
    label = stack_label(stack)
    part = part or Part()
    instructions = Instructions(
        label, specs, mode, address, launch.copied_under, launch.setup, part.node, part.port
    )
    instructions.write_limit, instructions.training = launch.write_limit, launch.training
    (folder / protocol.INSTRUCTIONS_FILE).write_bytes(protocol.encode(instructions))


def _variables(scratch: Scratch, launch: Launch) -> dict[str, str]:
    shared = {
        # The cache is shared, so that only the first worker of a stack compiles it in full.
        "TORCHINDUCTOR_CACHE_DIR": str(scratch.folder / "inductor"),
        "TRITON_CACHE_DIR": str(scratch.folder / "inductor" / "triton"),
        # Some libraries count the GPUs when imported. Through CUDA, that would rule out forking.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        **os.environ,
        "PYTHONUNBUFFERED": "1",
        # NCCL's monitor would mistake a frozen rank for a hang. We detect hangs ourselves.
        "TORCH_NCCL_ENABLE_MONITORING": "0",
        **launch.variables,
    }
    if shared.get("OMP_WAIT_POLICY", "").upper() == "ACTIVE":
        del shared["OMP_WAIT_POLICY"]  # idle threads would spin
    return shared


def _command(launch: Launch) -> list[str]:
    return entry_command(launch.program) if isinstance(launch.program, str) else launch.program


def start_fork_server(scratch: Scratch, target: Target) -> None:
    """Start the fork server ahead of its first fork, so that it imports in the meantime."""
    launch = target.launch(scratch.new_folder(), Mode(forked=True))
    scratch.fork_server(_command(launch), _variables(scratch, launch), launch.fork_server)


def write_limit_message(limit: int) -> str:
    return (
        f"it wrote over {limit / 2**30:.3g} GiB, which is the limit for one measuring run. Have it "
        "save less often while it is measured, or raise --write-limit"
    )


def _bytes_in(folder: Path, changed_since: float) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # the script may just have deleted it
                info = Path(parent, name).lstat()
                if info.st_mtime >= changed_since:
                    total += 512 * info.st_blocks
    return total


class Processes:
    """The processes of one worker: a tree for each rank that we start, or one tree for a script."""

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
        self.parts: RemoteParts | None = None
        self._script: psutil.Process | None = None
        self._max_free_bytes, self._began = shutil.disk_usage(self.folder).free, time.time()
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
        self._min_shared_bytes = shutil.disk_usage("/dev/shm").used if launch.copied_under else 0
        arguments, variables = tried(stack)
        launch.variables = variables | launch.variables
        if isinstance(launch.program, list):
            launch.program = [*launch.program, *arguments]
        write_instructions(self.folder, launch, stack, mode, address, part)
        shared = _variables(scratch, launch)
        if part:  # each worker needs its own store, not that of a torchrun that started us
            shared.pop("TORCHELASTIC_USE_AGENT_STORE", None)
        # Inductor always keeps its precompiled header under TMPDIR, so that folder is linked to the
        # shared cache. Without the link, a worker only takes some seconds longer to start.
        with contextlib.suppress(KeyError, OSError):
            (cache := scratch.folder / "inductor").mkdir(exist_ok=True)
            (self.folder / f"torchinductor_{getpass.getuser()}").symlink_to(cache)
        self.trees: dict[int | None, ProcessTree] = {}
        with (self.folder / "log").open("ab") as log:
            output = sys.stderr.fileno() if mode.show_output else log.fileno()
            for rank in launch.ranks or (None,):
                per_process = {
                    protocol.FOLDER_VARIABLE: str(self.folder),
                    "TMPDIR": str(self.folder),
                }
                per_process |= launch.own_variables
                if rank is not None:
                    per_process["RANK"] = str(rank)
                if launch.may_fork:
                    fork_server = scratch.fork_server(_command(launch), shared, launch.fork_server)
                    tree = scratch.fork(fork_server, per_process, output)
                else:
                    tree = scratch.start(_command(launch), shared | per_process, output)
                self.trees[rank] = tree

    def exit_codes(self) -> list[int | None]:
        """Return the exit code of each local tree, then of each other node. None means running."""
        if self.parts:
            self.parts.nodes.listen()
        elsewhere = self.parts.exit_codes.values() if self.parts else ()
        return [*(tree.exit_code() for tree in self.trees.values()), *elsewhere]

    def has_ended(self, quantifier: Callable[..., bool] = any, wait_seconds: float = 0) -> bool:
        """Whether `any` or `all` of the trees have ended, waiting up to `wait_seconds` for that."""
        deadline = time.monotonic() + wait_seconds
        while not (ended := quantifier(code is not None for code in self.exit_codes())):
            if time.monotonic() >= deadline:
                break
            time.sleep(0.02)
        return ended

    def fault(self) -> Fault:
        """Return the root cause of a failure.

        A rank that died without reporting a fault is the cause, since the others only lost their
        peer.
        """
        self.has_ended(all, _PEERS_END_SECONDS)
        codes = dict(zip(self.trees, self.exit_codes(), strict=False))
        faults = read_faults(self.folder)
        if len(codes) > 1:
            for rank, code in codes.items():
                if code and all(fault.rank != rank for fault in faults):
                    return exit_fault(f"rank {rank}", code)
        if self.parts:
            for node, code in self.parts.exit_codes.items():
                has_cause = any(fault.node == node or fault.kind != "lost_peer" for fault in faults)
                if code and not has_cause:
                    return exit_fault(f"the process on {node}", code)
        ended = [exit_fault("the process", code) for code in codes.values() if code is not None]
        return [*faults, *ended, Fault("exited", "the process lost one of its ranks")][0]

    def _all_processes(self) -> Iterator[psutil.Process]:
        for tree in self.trees.values():
            with contextlib.suppress(psutil.Error):
                keeper = psutil.Process(tree.pid)
                yield from [keeper, *keeper.children(recursive=True)]

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self._all_processes():
            with contextlib.suppress(psutil.Error):
                total += sum(process.cpu_times()[:4])
        return total

    def _bytes_written(self) -> int:
        total = 0
        for process in self._all_processes():
            with contextlib.suppress(psutil.Error, AttributeError):  # some kernels do not count I/O
                total += process.io_counters().write_bytes
        return total

    def where_it_hangs(self) -> Fault | None:
        if self.parts:
            self.parts.tell("explain")
        fault = hanging.where_it_hangs(self._all_processes(), self.folder)
        if self.parts:
            self.has_ended(wait_seconds=_EXPLAINING_SECONDS)
        return fault

    def _bytes_in_shared_memory(self) -> int:
        """Return the size of the script's files in /dev/shm.

        A loader's batches have no file names there, so they do not count.
        """
        if self.launch.why_no_step is None:
            return 0
        if self._script is None:
            self._script = next(itertools.islice(self._all_processes(), 1, None), None)
        if self._script is None:
            return 0
        folder = Path(f"/proc/{self._script.pid}/root/dev/shm")
        try:
            used = shutil.disk_usage(folder).used
        except OSError:  # the script has ended
            return 0
        # An overlay on /dev/shm starts empty. Summing file sizes is slow, so it is done only after
        # usage has grown a lot.
        self._min_shared_bytes = min(self._min_shared_bytes, used)
        grown = used - self._min_shared_bytes
        is_near_limit = grown > self.launch.write_limit / 4
        return min(grown, _bytes_in(folder, self._began)) if is_near_limit else 0

    def write_limit_fault(self) -> Fault | None:
        """Return a fault if the worker has exceeded its write limit.

        Summing file sizes is slow, so it is done only once the disk has lost half of the limit.
        """
        limit = self.launch.write_limit - self._bytes_in_shared_memory()
        free = shutil.disk_usage(self.folder).free
        self._max_free_bytes = max(self._max_free_bytes, free)
        if (lost := self._max_free_bytes - free) <= limit / 2:
            return None
        if self.launch.copied_under:  # copied files keep their old times, so they are not counted
            written = _bytes_in(self.folder, self._began)
        else:  # a temporary file, or one being copied into the overlay, has no name to list
            written = max(_bytes_in(self.folder, 0), min(lost, self._bytes_written()))
        if written <= limit:
            return None
        self._max_free_bytes = free
        return Fault("error", write_limit_message(self.launch.write_limit))

    def kill(self) -> None:
        for tree in self.trees.values():
            tree.kill()

    def output(self) -> str:
        sections = []
        for path in [*sorted(self.folder.glob("log of *")), self.folder / "log"]:
            with contextlib.suppress(OSError), path.open("rb") as log:
                if self.parts:
                    sections.append(f"--- the {path.name} ---")
                if (excess := path.stat().st_size - _MAX_LOG_BYTES) > 0:
                    sections.append(log.read(_MAX_LOG_BYTES // 2).decode(errors="replace"))
                    sections.append(f"--- {excess:,} bytes are left out ---")
                    log.seek(excess, os.SEEK_CUR)
                sections.append(log.read().decode(errors="replace"))
        return "\n".join(sections)

    def close(self) -> None:
        self.kill()
        if self.parts:
            self.parts.close()
        remove_tree(str(self.folder))
