"""`train` and `run` on two hosts."""

import json
from pathlib import Path

import pytest
from helpers import (
    MAIN_MODULE,
    SMALL,
    perfadvisor,
    result_of,
    wait_for,
)
from two_hosts import FIRST, finish, ip, start, under_srun


def under_torch(launcher, hosts, *arguments):
    flags = ["--nnodes", 2, "--nproc-per-node", 1, "--master-addr", FIRST, "-m"]
    command = ["-m", f"torch.distributed.{launcher}", *flags]
    return [
        start(host, [*command, "--node-rank", rank, MAIN_MODULE, *arguments])
        for rank, host in enumerate(hosts)
    ]


@pytest.mark.slow
def test_a_training_outlives_the_death_of_a_host(hosts, images):
    flags = [*SMALL, "--data", images, "--batch-size", 32, "--set", "log_to_tensorboard=no"]
    first, second = under_srun(hosts, "train", "--out", "out", *flags, "--timeout", 6)
    wait_for(lambda: list(Path(hosts[0]).glob("out/checkpoints/*.pt")) or first.poll() is not None)
    assert ip("-n", hosts[1], "link", "set", "wire", "down")  # a dead host says nothing
    second.kill()
    output = "".join(first.communicate(timeout=120))
    assert first.returncode == 1 and "lost contact with another rank" in output, output
    assert "Traceback" not in output
    second.communicate()
    assert ip("-n", hosts[1], "link", "set", "wire", "up")

    newest = max(Path(hosts[0]).glob("out/checkpoints/*.pt"))
    flags += ["--steps", int(newest.stem.removeprefix("step-")) + 3]
    outputs = finish(under_torch("run", hosts, "train", "--out", "out", *flags))
    assert "Resuming at step" in outputs[0] and not Path(hosts[1], "out").exists()
    ours = json.loads(Path(hosts[0], "out/result.json").read_text())
    on_one_host, _ = result_of("train", "--out", "one", "--gpus", 2, *flags)
    assert ours["weights_sha256"] == on_one_host["weights_sha256"]
    assert (ours["valid_samples"], ours["environment"]["ranks"]) == (26, 2)


@pytest.mark.slow
def test_run_under_the_older_launcher_and_under_srun_can_be_compared(hosts, images):
    flags = ["run", *SMALL, "--data", images, "--json"]
    finish(under_torch("launch", hosts, *flags, "a.json"))  # which passes --local-rank
    outputs = finish(under_srun(hosts, *flags, "b.json"))
    assert "2 DDP ranks from srun" in outputs[0] and not outputs[1].count("Step")
    files = [Path(hosts[0], name) for name in ("a.json", "b.json")]
    a, b = (json.loads(file.read_text()) for file in files)
    assert a["losses"] == b["losses"] and a["samples_per_second"] * a["step_ms"] == pytest.approx(
        8000
    )
    assert "Verdict" in perfadvisor("compare", *files).stdout
