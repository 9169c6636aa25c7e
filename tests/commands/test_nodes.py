"""One command, started on each of two hosts."""

import contextlib
import json
import pickle
import socket
import sys
import threading
from pathlib import Path

import pytest
from helpers import SMALL, children_of_this_test, python, rungs_of, wait_for, write_plugin
from two_hosts import FIRST, finish, ip, start, under_srun

from perfadvisor.commands._nodes.joining import own_command
from perfadvisor.commands._nodes.meeting import KEY_VARIABLE, Meeting
from perfadvisor.commands._nodes.membership import Membership, find_membership
from perfadvisor.errors import BadInput
from perfadvisor.process.link import Link, UnknownPeer, _context
from perfadvisor.worker.process import free_port

#: It takes torchrun's flags itself, which spares each worker a second import of torch.
SCRIPT = """\
import os, sys, time, torch
rank = int(sys.argv[sys.argv.index("--node-rank") + 1])
os.environ.update(LOCAL_WORLD_SIZE="1", GLOO_SOCKET_IFNAME="wire")
torch.distributed.init_process_group("gloo", "tcp://10.77.0.1:29500", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(int(os.environ.get("STEPS", 10**6))):
    time.sleep(0.01 * rank)
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step(), optimizer.zero_grad()
"""


def on_both(hosts, *flags, variables=()):
    started = []
    for rank, host in enumerate(hosts):
        Path(host, "train.py").write_text(SCRIPT)
        script = [sys.executable, "train.py", "--nnodes", 2, "--master-addr", FIRST]
        words = [*flags, "--allow-network", "--json", "r.json", "--", *script, "--node-rank", rank]
        started.append(start(host, ["-m", "perfadvisor", *words], variables))
    return started


def first_result(hosts):
    assert not Path(hosts[1], "r.json").exists()
    return json.loads(Path(hosts[0], "r.json").read_text())


@pytest.mark.slow
def test_a_ladder_times_the_slowest_rank_and_finds_a_fault_on_the_other_node(hosts):
    faults = """
    @hookimpl
    def perfadvisor_optimizer_step(optimizer, training):
        if training.rank == 1:
            {}
    """
    wrong = write_plugin(
        "wrong", faults.format("optimizer.param_groups[0]['params'][0].grad *= -1")
    )
    crash = write_plugin("crash", faults.format("raise ValueError('only here')"))
    flags = ["--plugin", wrong, "--plugin", crash, "--opt", "wrong,crash,fused_adam", "--keep-all"]
    outputs = finish(on_both(hosts, "ladder", *flags))
    rungs = rungs_of(result := first_result(hosts))
    assert "on rank 1" in rungs["wrong"]["reason"]
    assert "on node 1" in rungs["crash"]["reason"] and "only here" in rungs["crash"]["reason"]
    assert rungs["fused_adam"]["numerics"] == "same" and rungs["baseline"]["step_ms"] > 10
    assert result["environment"]["placement"] == "2 ranks on the CPU of 2 nodes over gloo"
    assert "prints the result" in outputs[1] and "fused_adam" not in outputs[1]


@pytest.mark.slow
def test_advice_names_the_slow_rank_and_its_node(hosts):
    outputs = finish(on_both(hosts, "advise", "--budget", 4))
    assert first_result(hosts)["straggler"] == 1 and "rank 1, on node 1" in outputs[0]


@pytest.mark.slow
def test_a_patch_is_verified_on_each_nodes_own_copy(hosts):
    line = next(each for each in SCRIPT.splitlines() if "AdamW" in each)
    change = f"@@ -6,1 +6,1 @@\n-{line}\n+{line}; assert not rank, 'patched'\n"
    Path("p").write_text(f"--- a/train.py\n+++ b/train.py\n{change}")
    started = on_both(hosts, "verify", "--patch", Path("p").resolve(), variables={"STEPS": "12"})
    assert [each.communicate(240) and each.returncode for each in started] == [1, 1]
    assert "on node 1" in (reason := first_result(hosts)["reason"]) and "patched" in reason


@pytest.mark.slow
def test_a_lost_node_is_named_and_finished_rungs_are_saved(hosts):
    slow = "@hookimpl\ndef perfadvisor_setup():\n    time.sleep(60)\n"
    flags = ["--plugin", write_plugin("slow", slow), "--opt", "anomaly_off,slow", "--timeout", 8]
    first, second = on_both(hosts, "ladder", *flags)
    saved = Path(hosts[0], "r.json")
    wait_for(lambda: saved.exists() and "already_on" in saved.read_text())
    assert ip("-n", hosts[1], "link", "set", "wire", "down")  # a dead host says nothing
    outputs = ["".join(each.communicate(60)) for each in (first, second)]
    assert (first.returncode, second.returncode) == (1, 1), outputs
    assert "node 1 (" in outputs[0] and "node 0 (" in outputs[1]
    assert all("was lost" in each and "Traceback" not in each for each in outputs)
    assert list(rungs_of(first_result(hosts))) == ["baseline", "anomaly_off"]
    wait_for(lambda: not children_of_this_test(), 10)


@pytest.mark.slow
def test_the_workload_scales_from_one_node_to_two_under_srun(hosts, images):
    finish(under_srun(hosts, "scale", *SMALL, "--data", images, "--json", "r.json"))
    rows = first_result(hosts)["rows"]
    assert [(row["kind"], row["ranks"]) for row in rows if row["speedup"]] == [
        (kind, ranks) for kind in ("weak", "strong") for ranks in (1, 2)
    ]


def test_only_a_peer_with_the_jobs_key_is_let_in(monkeypatch, capsys):
    port, found = free_port(), []

    def meeting(index, key, job="train.py"):
        monkeypatch.setenv(KEY_VARIABLE, key)
        return Meeting(Membership(2, index, "127.0.0.1", port, job), "ladder", None)

    first = meeting(0, "ours")
    with first.listener() as listener:
        gathering = threading.Thread(target=lambda: found.append(first.gather(listener, {})))
        gathering.start()
        with socket.create_connection(("127.0.0.1", port)) as stranger:
            stranger.sendall(pickle.dumps({"nonce": 1}) + b"\n")
            for other in (meeting(1, "another"), meeting(1, "ours", "other.py")):
                with pytest.raises(BadInput, match="not a node of this job"):
                    other.join()
        link = meeting(1, "ours").join()
        gathering.join()
    assert link.receive()[0]["name"] == found[0].links[0].name
    assert capsys.readouterr().err.count("Rejected") == 3
    link.connection.close()
    found[0].end(0, "")


def test_a_stranger_is_told_nothing_and_a_node_in_between_is_found_out():
    def greeting(connection, is_first, key):
        link = Link(connection, "")
        with contextlib.suppress(UnknownPeer), link.connection:
            heard.append(link.greet(key, is_first, {"host": "our-host"}))
        link.connection.close()

    def started(*arguments):
        (thread := threading.Thread(target=greeting, args=arguments)).start()
        return thread

    heard, (first, stranger), (node, between) = [], socket.socketpair(), socket.socketpair()
    threads = [started(first, True, b"key"), started(node, False, b"key")]
    with (
        _context(is_first=True).wrap_socket(between, server_side=True) as to_the_node,
        _context(is_first=False).wrap_socket(stranger) as to_the_first,
    ):
        to_the_first.sendall(to_the_node.recv(4096))
        assert to_the_first.recv(4096) == b"" and "AES256" in to_the_first.cipher()[0]
    for thread in threads:
        thread.join()
    assert not heard


SLURM = {"SLURM_PROCID": "1", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "4", "MASTER_ADDR": "a"}


@pytest.mark.parametrize(
    ("command", "variables", "expected"),
    [
        ("torchrun --nproc-per-node 8 t.py", {}, None),
        ("torchrun --nnodes=3 --node_rank=2 --master_addr=a t.py", {}, (3, 2, "a", 29500)),
        (
            "torchrun --nnodes 2:4 --rdzv-backend c10d --rdzv-endpoint a t.py",
            {},
            (4, None, "a", 29400),
        ),
        ("torchrun --rdzv_endpoint [::1]:7 t.py", {"PET_NNODES": "2"}, (2, 0, "::1", 7)),
        ("sh -c torchrun --nnodes 2 --node-rank $N t.py", {"N": "1"}, (2, 1, "127.0.0.1", 29500)),
        (
            "accelerate launch --num_machines 2 --machine_rank 1 --main_process_ip a",
            {},
            (2, 1, "a", 29500),
        ),
        ("python -c 'unclosed", {}, None),
        ("torchrun t.py --nnodes 2", {}, None),
        ("python t.py --num_machines 4", {}, None),
        ("bash -lc torchrun --nnodes '$N' t.py", {"N": "2"}, (2, 0, "127.0.0.1", 29500)),
        (
            "accelerate launch --num_machines 2 --rdzv_backend c10d --main_process_ip a t.py",
            {},
            (2, None, "a", 29500),
        ),
        ("python t.py", SLURM | {"MASTER_PORT": "9"}, (4, 1, "a", 9)),
        ("python t.py", SLURM | {"SLURM_PTY_PORT": "5"}, None),
    ],
)
def test_a_node_knows_its_place(command, variables, expected):
    member = find_membership(command.split(), variables)
    assert (member and (member.nodes, member.index, member.address, member.port)) == expected


def test_each_node_keeps_its_own_launcher_flags_under_a_changed_command():
    theirs, ours = (
        ["run", "--rank", "0", "t.py", "-j", "0"],
        ["run", "--rank", "1", "--x", "t.py", "-j", "0"],
    )
    sent = ["env", "A=1", "run", "--rank", "0", "t.py", "-j", "4"]
    assert own_command(sent, [theirs], [ours]) == [
        "env",
        "A=1",
        "run",
        "--rank",
        "1",
        "--x",
        "t.py",
        "-j",
        "4",
    ]


def test_a_measured_rank_waits_longer_than_the_other_worker_may_compile():
    code = """if True:
        import datetime, torch
        from perfadvisor.worker.torch_compat import never_time_out
        never_time_out()
        given = {"store": torch.distributed.HashStore(), "timeout": datetime.timedelta(seconds=1)}
        torch.distributed.init_process_group("gloo", rank=0, world_size=1, **given)
        for group in torch.distributed.group.WORLD, torch.distributed.new_group():
            print(group._get_backend(torch.device("cpu")).options._timeout.days)
    """
    Path("wait.py").write_text(code)
    assert python("wait.py").stdout.split()[-2:] == ["7", "7"]
