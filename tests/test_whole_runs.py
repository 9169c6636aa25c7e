"""Whole commands as a user starts them: the real launcher, fork server and sandbox, from cold."""

import subprocess
import sys
from pathlib import Path

from helpers import SMALL, children_of_this_test, python, result_of, rungs_of

#: Anomaly detection is slow enough for any machine to show, since it keeps a stack for each node.
SCRIPT = """import torch

torch.autograd.set_detect_anomaly(True)
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(20)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(torch.randn(1600, 8), batch_size=4)
for epoch in range(3):
    for batch in loader:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    torch.save(model.state_dict(), "weights.pt")
print("anomaly detection:", torch.is_anomaly_enabled())
"""
COMMAND = ["--allow-unprotected", "--", sys.executable, "train.py"]


def test_optimize_hands_over_a_patch_that_applies_and_runs():
    Path("train.py").write_text(SCRIPT)
    flags = ["--opt", "anomaly_off", "--patch", "faster.patch"]
    result, _ = result_of("optimize", *flags, *COMMAND, cold=True)
    assert (result["recommended"], result["total_steps"]) == (["anomaly_off"], 1200)
    assert not Path("weights.pt").exists() and not children_of_this_test()
    subprocess.run(["patch", "-p1", "--input", "faster.patch"], check=True)
    assert "anomaly detection: False" in python(*result["optimized_command"][1:]).stdout


def test_a_ladder_times_and_checks_two_ranks_of_the_built_in_workload(images):
    flags = [*SMALL, "--data", images, "--batch-size", 8, "--gpus", 2, "--opt", "nhwc"]
    result, _ = result_of("ladder", *flags, "--budget", 25, cold=True)
    rung = rungs_of(result)["nhwc"]
    assert (result["environment"]["ranks"], rung["numerics"]) == (2, "same") and rung["rounds"]
    assert not children_of_this_test()


def test_advise_profiles_a_script():
    Path("train.py").write_text(SCRIPT)
    result, _ = result_of("advise", *COMMAND, cold=True)
    assert "anomaly_detection" in [finding["id"] for finding in result["findings"]]
    assert result["total_steps"] == 1200 and not children_of_this_test()
