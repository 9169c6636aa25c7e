"""Two hosts made of network namespaces, joined by a veth pair."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import warm
from helpers import children_of_this_test, start_python, wait_for

FIRST = "10.77.0.1"


def ip(*words):
    return subprocess.run(["ip", *words], capture_output=True).returncode == 0


def make_hosts():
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
    """With the variables that srun sets."""
    job = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_LOCALID": "0"}
    job |= {"SLURM_STEP_NODELIST": "10.77.0.[1-2]", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
    return [
        start(host, ["-m", "perfadvisor", *arguments], job | {"SLURM_PROCID": str(rank)})
        for rank, host in enumerate(hosts)
    ]


def finish(processes):
    outputs = ["".join(process.communicate(timeout=240)) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    return outputs
