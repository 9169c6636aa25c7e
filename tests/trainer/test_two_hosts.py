"""Two hosts made of network namespaces, joined by a veth pair."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import warm
from helpers import (
    MAIN_MODULE,
    SMALL,
    children_of_this_test,
    perfadvisor,
    result_of,
    start_python,
    wait_for,
)

FIRST = "10.77.0.1"


def ip(*words):
    return subprocess.run(["ip", *words], capture_output=True).returncode == 0


@pytest.fixture
def hosts():
    names = [f"perfadvisor-{os.getpid()}-{number}" for number in (0, 1)]
    if not shutil.which("ip") or not ip("netns", "add", names[0]):
        pytest.skip("needs iproute2 and the right to make network namespaces")
    try:
        assert ip("netns", "add", names[1])
        pair = f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"
        assert ip(*pair.split())
        for number, name in enumerate(names, 1):
            Path(name).mkdir()  # each has its own disk
            assert ip("-n", name, "addr", "add", f"10.77.0.{number}/24", "dev", "wire")
            assert all(ip("-n", name, "link", "set", link, "up") for link in ("wire", "lo"))
        yield names
        wait_for(lambda: not children_of_this_test())  # one of them removes the temporary folder
    finally:
        for child in children_of_this_test():
            child.kill()
        for name in names:
            ip("netns", "delete", name)


def start(host, command, variables=()):
    return start_python(*command, cwd=host, env=os.environ | dict(variables) | {warm.NETWORK: host})


def under_srun(hosts, *arguments):
    """With the variables that srun sets; Slurm itself is not installed."""
    job = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_LOCALID": "0"}
    job |= {"SLURM_STEP_NODELIST": "10.77.0.[1-2]", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
    return [
        start(host, ["-m", "perfadvisor", *arguments], job | {"SLURM_PROCID": str(rank)})
        for rank, host in enumerate(hosts)
    ]


def under_torch(launcher, hosts, *arguments):
    flags = ["--nnodes", 2, "--nproc-per-node", 1, "--master-addr", FIRST, "-m"]
    command = ["-m", f"torch.distributed.{launcher}", *flags]
    return [
        start(host, [*command, "--node-rank", rank, MAIN_MODULE, *arguments])
        for rank, host in enumerate(hosts)
    ]


def finish(processes):
    outputs = ["".join(process.communicate(timeout=240)) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    return outputs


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
