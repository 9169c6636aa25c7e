"""The step time that we report for a script, against the script's own when it is left alone."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from perfadvisor.measure.budget import Budget
from perfadvisor.measure.runner import Runner
from perfadvisor.process.scratch import Scratch
from perfadvisor.script.protection import strongest_protection
from perfadvisor.script.staging import stage
from perfadvisor.script.target import ScriptTarget
from perfadvisor.worker.process import PINNED_ALLOCATOR

SCRIPT = """
import sys, time, torch
from torch import nn

workers, wait, width = int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6
    def __getitem__(self, index):
        time.sleep(wait)
        return torch.randn(width)

model = nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for step, rows in enumerate(torch.utils.data.DataLoader(Rows(), 16, num_workers=workers)):
    optimizer.zero_grad()
    model(rows).square().mean().backward()
    optimizer.step()
    if step == 10:
        began = time.perf_counter()
    if step == 110 and "alone" in sys.argv:
        sys.exit(print(10 * (time.perf_counter() - began)))
"""
CASES = {"compute-bound": ["0", "0", "1500"], "loader-bound": ["2", "0.004", "64"]}


def left_alone_ms(command: list[str]) -> float:
    pinned = {name: str(value) for name, (_, value) in PINNED_ALLOCATOR.items()}
    return float(subprocess.check_output([*command, "alone"], env=os.environ | pinned))


def main() -> None:
    Path("train.py").write_text(SCRIPT)
    for name, arguments in CASES.items():
        command = [sys.executable, "train.py", *arguments]
        alone = [left_alone_ms(command)]
        with Scratch() as scratch:
            staged, protection = stage(scratch.new_folder(), []), strongest_protection(scratch)
            target = ScriptTarget(command, staged, scratch.folder, protection)
            ours = (
                Runner(scratch, target)
                .benchmark_cross_process([], [], Budget(18, strict=True))
                .reference.step_ms
            )
        alone.append(left_alone_ms(command))
        error = ours / statistics.fmean(alone) - 1
        print(f"{name}: {ours:.1f} ms; alone {alone[0]:.1f} and {alone[1]:.1f}: {error:+.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
