"""Verdicts on two FSDP2 ranks and on two nodes, and the coordinator's cost for many ranks.

python benchmarks/distributed.py fsdp|nodes [REPEATS [FLAG...]]   a planted 10%, none, a fault
python benchmarks/distributed.py ranks                            32 to 256 workers that only answer

The two nodes are two commands on this machine, which meet over loopback.
"""

import json
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from perfadvisor import protocol
from perfadvisor.measure.blocks import run_block
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.target import Launch
from perfadvisor.process.worker import Worker
from perfadvisor.worker.process import free_port

HERE = Path(__file__).resolve().parent
FAULT = """
from perfadvisor import Optimization, hookimpl

@hookimpl
def perfadvisor_describe():
    return Optimization(name="fault", summary="one rank loses one tensor's gradient")

@hookimpl
def perfadvisor_optimizer_step(optimizer, training):
    if training.rank == 1:
        optimizer.param_groups[0]["params"][2].grad.zero_()
"""


def ladder(scenario: str, folder: Path, flags: list[str]) -> list[dict]:
    script, port = str(HERE.parent / "examples/scripts/sharded.py"), str(free_port())
    launchers = [["--nproc-per-node", "2"]]
    if scenario == "nodes":
        launchers = [["--nnodes", "2", "--node-rank", str(node)] for node in (0, 1)]
    words = [sys.executable, "-m", "perfadvisor", "ladder", "--each", *flags]
    words += ["--json", str(folder / "result.json"), "--", "env", "OMP_NUM_THREADS=1"]
    words += [sys.executable, "-m", "torch.distributed.run", "--master-port", port]
    commands = [subprocess.Popen([*words, *each, script], stdout=sys.stderr) for each in launchers]
    assert not any(command.wait() for command in commands)
    return json.loads((folder / "result.json").read_text())["rungs"][1:]


def verdicts(scenario: str, repeats: str = "10", *more_flags: str) -> None:
    """Each repeat is a rung of its own, under another name."""
    with tempfile.TemporaryDirectory() as name:
        folder, flags, labels = Path(name), [], ["fault"]
        (folder / "fault.py").write_text(FAULT)
        for number in range(int(repeats)):
            for kind, choice in (("planted", "=0.1"), ("nothing", "")):
                source = (HERE / f"{kind}.py").read_text()
                own = f"{kind}{number}"
                (folder / f"{own}.py").write_text(source.replace(f'name="{kind}', f'name="{own}'))
                labels.append(own + choice)
        flags = [f"--plugin={path}" for path in folder.glob("*.py")]
        fault, *rungs = ladder(scenario, folder, [*flags, *more_flags, "--opt", ",".join(labels)])
    for kind in ("planted", "nothing"):
        print(kind, dict(Counter(r["verdict"] for r in rungs if r["name"].startswith(kind))))
    print(f"a fault on rank 1: {fault['verdict']}, {fault['reason']}")


class Answering:
    """One process that holds a connection for each rank."""

    kind, steps_before_ready = "workload", 0

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks

    def launch(self, folder: Path, mode: protocol.Mode) -> Launch:
        return Launch({}, [sys.executable, __file__, "answer", str(folder), str(self.ranks)])


def answer(folder: str, count: str) -> None:
    given = protocol.decode(Path(folder, "instructions").read_bytes(), protocol.Instructions)
    connections = [socket.socket(socket.AF_UNIX) for _ in range(int(count))]
    readers = [each.makefile("rb") for each in connections]
    for rank, each in enumerate(connections):
        each.connect(given.address)
        each.sendall(protocol.encode(protocol.Ready(rank, len(connections))))
    reading = protocol.encode(protocol.BlockTiming(0.1, {"forward": 0.04, "backward": 0.06}))
    while True:
        for each, reader in zip(connections, readers, strict=True):
            reader.readline()
            each.sendall(reading)


def cost(count: str) -> None:
    blocks, before = 200, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with (
        Scratch() as scratch,
        Worker(scratch, Answering(int(count)), [], protocol.Mode()) as worker,
    ):
        worker.wait_until_ready(60)
        began = time.process_time()
        kept = [run_block(worker, protocol.RunBlock(1), 60) for _ in range(blocks)]
        ms = 1000 * (time.process_time() - began) / len(kept)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / int(count)
    print(
        f"{count} ranks: {1000 * ms / int(count):.0f} µs a block and {grown:.0f} KiB, for each rank"
    )


def ranks() -> None:
    for count in (32, 64, 128, 256):
        subprocess.run([sys.executable, __file__, "cost", str(count)], check=True)


if __name__ == "__main__":
    job, *rest = sys.argv[1:]
    {"answer": answer, "cost": cost, "ranks": ranks}.get(job, lambda *more: verdicts(job, *more))(
        *rest
    )
