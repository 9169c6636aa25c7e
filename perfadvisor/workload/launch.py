"""Starts the ranks of one worker: this process itself, or DDP ranks through torch's launcher."""

import gc
import importlib
import multiprocessing
import os
import signal
import sys
from pathlib import Path
from types import ModuleType

from perfadvisor.worker import process


def prepare(name: str = "perfadvisor.workload.rank") -> ModuleType:
    gc.disable()  # collecting while torch is imported takes a second and frees nothing
    module = importlib.import_module(name)
    gc.freeze()
    gc.enable()
    return module


def _launch(ranks: int, fork: bool) -> int:
    entrypoint = prepare().main if fork else sys.executable
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

    folder = Path(os.environ[process.FOLDER_VARIABLE])
    context = start_processes(
        name="rank",
        entrypoint=entrypoint,
        args=dict.fromkeys(range(ranks), () if fork else ("-P", "-m", __spec__.name, "rank")),
        envs={
            rank: {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
            for rank in range(ranks)
        },
        logs_specs=DefaultLogsSpecs(log_dir=str(folder / "elastic")),
        start_method="fork",
    )
    pids = context.pids()
    forked = {child.pid: child for child in multiprocessing.active_children()}
    result = context.wait(period=0.1)
    failures = result.failures if result else {}
    for rank, pid in pids.items() if failures else ():
        # Of forked ranks, the launcher reports only the failure that it noticed first.
        code = (
            failures[rank].exitcode if rank in failures else pid in forked and forked[pid].exitcode
        )
        # A rank that died without a word is the cause; the others only lost their peer.
        if code and code != -signal.SIGTERM and not any(folder.glob(f"failure-*-{pid}")):
            process.leave_failure_note(f"rank {rank} {process.describe_exit(code)}", first=True)
    return 1 if failures else 0


def main() -> None:
    workload = process.read_instructions()["workload"]
    placement = workload["placement"]
    if sys.argv[1:] == ["rank"] or placement["seat"]:
        prepare().main()
    elif placement["backend"] is None:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        prepare().main()
    else:
        os._exit(_launch(placement["ranks"], workload["fork"]))


if __name__ == "__main__":
    main()
