"""Starts the processes of one worker, and finds out which of them is to blame when one ends."""

import contextlib
import getpass
import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from perfadvisor import protocol
from perfadvisor.process.scratch import Kept, Scratch, entry_command
from perfadvisor.process.target import Launch, Target
from perfadvisor.protocol import Fault, Instructions, Mode
from perfadvisor.results.cards import Card, stack_label, tried
from perfadvisor.worker.faults import exit_fault, read_faults

# Left alone, identical processes take 250 to 3,300 page faults a step by the luck of their heaps,
# and differ by up to 18%.
PINNED_ALLOCATOR = {
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_MMAP_THRESHOLD_": "33554432",
    "MALLOC_TOP_PAD_": "67108864",
}
#: A rank that lost its peer may end a moment before the peer's own end is seen.
_PEERS_END_SECONDS = 1
_LOG_TAIL_BYTES = 1 << 20


def instruct(
    folder: Path, launch: Launch, stack: Sequence[Card], mode: Mode, address: str | None = None
) -> None:
    specs, label = [card.spec for card in stack], stack_label(stack)
    instructions = Instructions(label, specs, mode, address, launch.copied_under, launch.setup)
    (folder / protocol.INSTRUCTIONS_FILE).write_bytes(protocol.encode(instructions))


def _variables(scratch: Scratch, launch: Launch, mode: Mode) -> dict[str, str]:
    shared = {
        # Shared, so that only the first worker of a stack compiles it in full.
        "TORCHINDUCTOR_CACHE_DIR": str(scratch.folder / "inductor"),
        **os.environ,
        **(PINNED_ALLOCATOR if mode.pin_allocator else {}),
        "PYTHONUNBUFFERED": "1",
        **launch.variables,
    }
    if shared.get("OMP_WAIT_POLICY", "").upper() == "ACTIVE":
        del shared["OMP_WAIT_POLICY"]  # idle threads would spin
    return shared


def _command(launch: Launch) -> list[str]:
    return entry_command(launch.program) if isinstance(launch.program, str) else launch.program


def start_template(scratch: Scratch, target: Target, mode: Mode) -> None:
    """Ahead of its first fork, so that it imports meanwhile."""
    launch = target.launch(scratch.new_folder(), mode)
    scratch.template(_command(launch), _variables(scratch, launch, mode), launch.template)


class Processes:
    """One tree of processes for each rank that we start, or one for a script."""

    def __init__(
        self,
        scratch: Scratch,
        target: Target,
        stack: Sequence[Card],
        mode: Mode,
        address: str | None = None,
    ) -> None:
        self.folder = scratch.new_folder()
        self.launch = launch = target.launch(self.folder, mode)
        arguments, variables = tried(stack)
        launch.variables = variables | launch.variables
        if isinstance(launch.program, list):
            launch.program = [*launch.program, *arguments]
        instruct(self.folder, launch, stack, mode, address)
        shared = _variables(scratch, launch, mode)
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
                    template = scratch.template(_command(launch), shared, launch.template)
                    tree = scratch.fork(template, own, output)
                else:
                    tree = scratch.start(_command(launch), shared | own, output)
                self.trees[rank] = tree

    def exit_codes(self) -> list[int | None]:
        return [tree.exit_code() for tree in self.trees.values()]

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
        codes = dict(zip(self.trees, self.exit_codes(), strict=True))
        faults = read_faults(self.folder)
        for rank, code in codes.items() if len(codes) > 1 else ():
            if code and all(fault.rank != rank for fault in faults):
                return exit_fault(f"rank {rank}", code)
        ended = [exit_fault("the process", code) for code in codes.values() if code is not None]
        return [*faults, *ended, Fault("exited", "the process lost one of its ranks")][0]

    def cpu_seconds(self) -> float:
        total = 0.0
        for tree in self.trees.values():
            with contextlib.suppress(psutil.Error):
                keeper = psutil.Process(tree.pid)
                for process in [keeper, *keeper.children(recursive=True)]:
                    with contextlib.suppress(psutil.Error):
                        total += sum(process.cpu_times()[:4])
        return total

    def output(self) -> str:
        with contextlib.suppress(OSError), (self.folder / "log").open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            return log.read().decode(errors="replace")
        return ""

    def close(self) -> None:
        for tree in self.trees.values():
            tree.kill()
        shutil.rmtree(self.folder, ignore_errors=True)
