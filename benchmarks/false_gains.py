"""How often `optimize` claims a gain where there is none.

    false_gains.py [RUNS] [SECONDS]

Each run is a whole command with a budget of SECONDS, and a plugin that does nothing. The plugin
says that it starts slowly, so it gets no trial, and the final benchmark alone must refuse it. The
script's run is so long that its start-up cannot hide a false gain of its steps.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

SCRIPT = """\
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
data = TensorDataset(torch.randn(4096, 512), torch.randint(512, (4096,)))
sampler = RandomSampler(data, replacement=True, num_samples=256 * 10_000)
for epoch in range(2):
    for rows, labels in DataLoader(data, batch_size=256, sampler=sampler):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(rows), labels).backward()
        optimizer.step()
"""
PLUGIN = """\
from perfadvisor import Optimization, hookimpl

@hookimpl
def perfadvisor_describe():
    return Optimization(name="idle", summary="does nothing", slow_start=True)
"""


def main(runs: str = "30", seconds: str = "46") -> None:
    verdicts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "idle.py").write_text(PLUGIN)
        Path(folder, "train.py").write_text(SCRIPT)
        command = [sys.executable, "-m", "perfadvisor", "optimize", "--budget", seconds]
        command += ["--plugin", "idle.py", "--opt", "idle", "--json", "result.json"]
        command += ["--", sys.executable, "train.py"]
        for number in range(1, int(runs) + 1):
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            result = json.loads(Path(folder, "result.json").read_bytes())
            verdicts[
                "a gain" if result["recommended"] else result["verdict"] or "not compared"
            ] += 1
            print(f"after {number}: {dict(verdicts)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
