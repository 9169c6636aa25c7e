"""FSDP2 and DTensor, on two CPU ranks."""

import sys
from pathlib import Path

import pytest
import torch
from helpers import python, result_of, rungs_of, write_plugin

from perfadvisor.process.nodes import free_port

UNPROTECTED = "--allow-unprotected"
#: Its ranks are forks, since two more imports of torch would take most of each test's time.
SCRIPT = """\
import os, sys, torch
from torch import nn
from torch.distributed.fsdp import fully_shard

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)
    def forward(self, x):
        return x + self.down(self.up(x).tanh())

def train(rank, kind):
    address = "tcp://127.0.0.1:" + os.environ.get("PORT", "29517")
    torch.distributed.init_process_group("gloo", address, rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block(), nn.Linear(8, 1))
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    if kind == "tensor":
        from torch.distributed.tensor import parallel
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        for block in model[:2]:
            parallel.parallelize_module(block, mesh, plan)
    elif kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif kind == "first":
        from torch.distributed.fsdp import FullyShardedDataParallel
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    else:
        for part in (model[0], model[1], model):
            fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4, foreach=False)
    torch.manual_seed(rank * (kind != "tensor"))
    loader = torch.utils.data.DataLoader(torch.randn(4 * 40, 8), 4)
    for epoch in range(int(os.environ.get("EPOCHS", 1000))):
        for number, x in enumerate(loader, 1):
            (model(x) - x[:, :1].sin()).square().mean().backward()
            if number % 3 == 0 or number == len(loader) or (epoch, number) == (1, 20):
                optimizer.step(), optimizer.zero_grad()
    weights = [getattr(p, "to_local", lambda: p)().detach() for p in model.parameters()]
    torch.save(weights, f"{os.environ.get('OUT', 'out')}{rank}.pt")
    torch.distributed.barrier()

if os.environ.get("APPLY"):
    import perfadvisor
    perfadvisor.apply(os.environ["APPLY"])
torch.multiprocessing.start_processes(train, sys.argv[1:2], 2, start_method="fork")
"""


def on(kind):
    Path("train.py").write_text(SCRIPT)
    return [UNPROTECTED, "--", sys.executable, "train.py", kind]


def test_each_rung_acts_at_its_moment_and_a_fault_in_one_ranks_shard_is_caught():
    fault = """
    @hookimpl
    def perfadvisor_optimizer_step(optimizer, training):
        if training.rank == 1:
            optimizer.param_groups[0]["params"][2].grad.zero_()
    """
    good = "fsdp_keep_gathered,fsdp_prefetch,accumulate_no_sync,fused_adam,fsdp_bf16"
    flags = ["--plugin", write_plugin("fault", fault), "--opt", f"{good},chunked_loss,fault"]
    result, _ = result_of("ladder", "--no-measure", "--patch", "p", *flags, *on("fsdp"))
    rungs = rungs_of(result)
    assert {name: rungs[name]["numerics"] for name in good.split(",") if rungs[name]["kept"]} == (
        dict.fromkeys(good.split(","), "same")
    )
    assert result["total_numerics"] == result["patch"]["numerics"] == "same"
    assert "reshard_after_forward=False, mp_policy=" in Path("p").read_text()
    assert "sharded" in rungs["chunked_loss"]["reason"]
    assert rungs["fault"]["verdict"] == "changes_results" and "rank 1" in rungs["fault"]["reason"]
    assert result["environment"]["placement"] == "2 FSDP2 ranks on the CPU over gloo"


def test_tensor_parallelism_is_checked_in_16_bits_and_verified():
    result, _ = result_of("ladder", "--no-measure", "--opt", "amp", *on("tensor"))
    assert result["rungs"][1]["numerics"] == "same"
    result, _ = result_of("verify", "--opt", "set_to_none", "--steps", 12, *on("tensor"))
    assert result["verdict"] == "same"


def test_advice_tells_all_gather_from_reduce_scatter():
    result, done = result_of("advise", "--budget", 4, *on("fsdp"))
    found = {each["name"]: each for each in result["ranks"][0]["collectives"]}
    assert set(found) == {"all-gather", "reduce-scatter"} and "reduce-scatter" in done.stdout
    assert all(0 < each["exposed_ms"] <= each["ms"] + 1e-9 for each in found.values())


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_an_accumulation_that_is_cut_short_still_has_its_exchange(monkeypatch, kind):
    """The first epoch's end is foreseen. The second has an update out of turn."""
    monkeypatch.setenv("EPOCHS", "2")
    for name, apply in (("alone", ""), ("with", "accumulate_no_sync")):
        for variable, value in (("OUT", name), ("APPLY", apply), ("PORT", str(free_port()))):
            monkeypatch.setenv(variable, value)
        said = python(*on(kind)[-2:]).stderr
    assert said.count("accumulate_no_sync steps aside: an update came early") == 1
    for rank in (0, 1):
        ours, theirs = torch.load(f"with{rank}.pt"), torch.load(f"alone{rank}.pt")
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_the_first_fsdp_takes_its_own_switches_and_no_plugin():
    flags = ["--no-measure", "--opt", "fused_adam", "--try-env", "EPOCHS=999"]
    _, tried, plugin = result_of("ladder", *flags, *on("first"))[0]["rungs"]
    assert tried["numerics"] == "same" and "FSDP1" in plugin["reason"]


def test_deepspeed_is_refused_by_name():
    done = python("-m", "perfadvisor", "advise", "--", "python", "-V", "--deepspeed=a.json", code=2)
    assert "DeepSpeed is not supported" in done.stderr
