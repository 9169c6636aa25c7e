"""FSDP2 and DTensor, on two CPU ranks."""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from helpers import python, result_of, rungs_of, write_plugin

from perfadvisor.worker.process import free_port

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
            if (epoch, number) == (1, 10):
                optimizer.zero_grad()
            if number % 3 == 0 or number == len(loader) or (epoch, number) == (1, 20):
                "CLIP" in os.environ and nn.utils.clip_grad_norm_(model.parameters(), 0.001)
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_tensor_parallelism_is_checked_in_16_bits_and_verified():
    result, _ = result_of("ladder", "--no-measure", "--opt", "amp", *on("tensor"))
    assert result["rungs"][1]["numerics"] == "same"
    result, _ = result_of("verify", "--opt", "set_to_none", "--steps", 12, *on("tensor"))
    assert result["verdict"] == "same"


@pytest.mark.slow
def test_advice_tells_all_gather_from_reduce_scatter():
    result, done = result_of("advise", "--budget", 4, *on("fsdp"))
    found = {each["name"]: each for each in result["ranks"][0]["collectives"]}
    assert set(found) == {"all-gather", "reduce-scatter"} and "reduce-scatter" in done.stdout
    assert all(0 < each["exposed_ms"] <= each["ms"] + 1e-9 for each in found.values())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_an_accumulation_that_is_cut_short_still_has_its_exchange(monkeypatch, kind):
    """The first epoch's end is foreseen. The second discards a pass, and updates out of turn."""
    monkeypatch.setenv("CLIP", "1")
    monkeypatch.setenv("EPOCHS", "2")
    for name, apply in (("alone", ""), ("with", "accumulate_no_sync")):
        for variable, value in (("OUT", name), ("APPLY", apply), ("PORT", str(free_port()))):
            monkeypatch.setenv(variable, value)
        said = python(*on(kind)[-2:]).stderr
    assert said.count("accumulate_no_sync falls back: an update came early") == 1
    for rank in (0, 1):
        ours, theirs = torch.load(f"with{rank}.pt"), torch.load(f"alone{rank}.pt")
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_a_teacher_follows_its_student_though_weights_are_kept_gathered():
    Path("teach.py").write_text("""\
import sys, torch, perfadvisor
perfadvisor.apply(*sys.argv[1:])
from torch.distributed.fsdp import fully_shard
store = torch.distributed.HashStore()
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
torch.manual_seed(0)
mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
student, teacher = (torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)) for _ in "ab")
for part in (*student, student, *teacher, teacher):
    fully_shard(part, mesh=mesh)
pairs, x = list(zip(teacher.parameters(), student.parameters())), torch.ones(2, 4)
optimizer = torch.optim.SGD(student.parameters(), 0.1)
for step in range(6):
    with torch.set_grad_enabled(step % 2 == 0):
        print(wanted := teacher(x).detach().sum().item())
    (student(x) - wanted).square().mean().backward()
    optimizer.step(), optimizer.zero_grad()
    with torch.no_grad():
        for slow, fast in pairs:
            slow.lerp_(fast, 0.5)
""")
    alone = python("teach.py").stdout.split()[-6:]
    assert python("teach.py", "fsdp_keep_gathered").stdout.split()[-6:] == alone
    assert len(set(alone)) == 6


#: Accelerate shards only on GPUs, so it is told that these ranks have one. The rest is its own.
UNDER_A_TRAINER = """\
import os, sys, torch, accelerate, transformers

def train(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29517")
    begin = accelerate.PartialState.__init__

    def as_on_gpus(state, cpu=False, **options):
        begin(state, True, **options)
        state.distributed_type = accelerate.DistributedType.MULTI_GPU

    accelerate.PartialState.__init__ = as_on_gpus
    torch.manual_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (400, 8))]
    if sys.argv[1] == "trainer":
        arguments = transformers.TrainingArguments(
            "out", per_device_train_batch_size=4, num_train_epochs=99, optim="adamw_torch",
            fsdp=True, fsdp_config={"version": 2}, disable_tqdm=True, save_strategy="no")
        return transformers.Trainer(model, arguments, train_dataset=rows).train()
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True)
    accelerator = accelerate.Accelerator(fsdp_plugin=plugin)
    parts = model, torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(rows, 4)
    model, optimizer, loader = accelerator.prepare(*parts)
    for batch in (batch for epoch in range(99) for batch in loader):
        accelerator.backward(model(**batch).loss)
        optimizer.step(), optimizer.zero_grad()

torch.multiprocessing.start_processes(train, (), 2, start_method="fork")
"""


@pytest.mark.slow
@pytest.mark.parametrize("host", ["accelerate", "trainer"])
def test_under_accelerate_and_the_trainer(host):
    if not (find_spec("accelerate") and find_spec("transformers")):
        pytest.skip("needs accelerate and transformers")
    command = on(host)
    Path("train.py").write_text(UNDER_A_TRAINER)
    result, _ = result_of("ladder", "--no-measure", "--opt", "fsdp_keep_gathered", *command)
    assert result["environment"]["placement"] == "2 FSDP2 ranks on the CPU over gloo"
    assert result["rungs"][1]["numerics"] == "same"


@pytest.mark.slow
def test_the_first_fsdp_takes_its_own_switches_and_no_plugin():
    flags = ["--no-measure", "--opt", "fused_adam", "--try-env", "EPOCHS=999"]
    _, tried, plugin = result_of("ladder", *flags, *on("first"))[0]["rungs"]
    assert tried["numerics"] == "same" and "FSDP1" in plugin["reason"]


def test_deepspeed_is_refused_by_name():
    done = python("-m", "perfadvisor", "advise", "--", "python", "-V", "--deepspeed=a.json", code=2)
    assert "DeepSpeed is not supported" in done.stderr
