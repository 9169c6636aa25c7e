"""Each built-in integration on its real framework, and a third party's from the docs."""

import os
import re
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import ROOT, perfadvisor, python, result_of
from perfadvisor_integrations import ultralytics
from probing import observed

from perfadvisor.commands._nodes.membership import find_membership

SCRIPT = ["--allow-unprotected", "--", sys.executable, "train.py"]


def needs(*packages):
    missing = not all(map(find_spec, packages))
    return pytest.mark.skipif(missing, reason=f"needs {', '.join(packages)}")


MILL = """\
import os, torch
assert os.environ.get("MILL_TELEMETRY") == "off" or "PERFADVISOR_WORKER" not in os.environ
class Engine:
    def __init__(self, model, epochs, half=False):
        self.model, self.epochs, self.half = model, epochs, half
    def fit(self, loader):
        self.loader, optimizer = loader, torch.optim.SGD(self.model.parameters(), 0.01)
        for x in (x for _ in range(self.epochs) for x in loader):
            with torch.autocast("cpu", enabled=self.half):
                output = self.model(x)
            optimizer.zero_grad()
            output.float().square().mean().backward()
            optimizer.step()
"""


def install(monkeypatch, source):
    """As pip would. The framework is under site-packages, so that it is not the user's code."""
    (folder := Path("site-packages").resolve()).mkdir()
    (folder / "mill.py").write_text(MILL)
    (folder / "perfadvisor_mill.py").write_text(source)
    (about := folder / "perfadvisor_mill-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: perfadvisor-mill\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[perfadvisor.integrations]\nmill = perfadvisor_mill\n")
    monkeypatch.setenv("PYTHONPATH", f"{folder}:{os.environ['PYTHONPATH']}")
    Path("train.py").write_text(
        "import mill, torch\n"
        "loader = torch.utils.data.DataLoader(torch.randn(64, 8), 4)\n"
        "mill.Engine(torch.nn.Linear(8, 8), epochs=3).fit(loader)\n"
    )


@pytest.mark.slow
def test_the_docs_example_adds_a_framework(monkeypatch):
    page = (ROOT / "docs/integrations.md").read_text()
    install(monkeypatch, re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    result, _ = result_of("ladder", "--no-measure", "--opt", "amp", "--patch", "p.patch", *SCRIPT)
    assert (result["header"]["Framework"], result["total_steps"]) == ("Mill", 48)
    assert "+mill.Engine(torch.nn.Linear(8, 8), epochs=3, half=True)" in Path("p.patch").read_text()


def test_a_broken_integration_gets_one_message(monkeypatch):
    install(monkeypatch, "import missing_package")
    done = perfadvisor("advise", *SCRIPT, code=1)
    assert "the integration perfadvisor_mill cannot be loaded" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
@needs("transformers", "accelerate")
def test_subclasses_of_the_trainer_get_options_and_keep_the_users_own():
    Path("train.py").write_text(
        textwrap.dedent("""\
        import dataclasses, torch, transformers as t
        @dataclasses.dataclass
        class Recipe(t.TrainingArguments):
            width: int = 8
        class Tuner(t.Trainer):
            def __init__(self, args, **more):
                config = t.GPT2Config(vocab_size=32, n_embd=args.width, n_layer=1, n_head=1)
                super().__init__(t.GPT2LMHeadModel(config), args, **more)
        rows = [{"input_ids": r, "labels": r} for r in torch.randint(32, (50, 6))]
        unused = Recipe("other", use_cpu=True)
        recipe = Recipe(
            "out", use_cpu=True, optim="adamw_torch", per_device_train_batch_size=4,
            gradient_accumulation_steps=2, save_strategy="epoch", report_to="none"
        )
        trainer = Tuner(recipe, train_dataset=rows)
        trainer.train()
        print("steps", trainer.state.global_step)
        """)
    )
    flags = ["--no-measure", "--opt", "amp,fused_adam", "--patch", "p.patch"]
    result, _ = result_of("ladder", *flags, *SCRIPT)
    assert "GPT2LMHeadModel" in result["header"]["Model"]
    assert result["header"]["Run"].endswith("no validation before the end; saving every 7 steps")
    subprocess.run(["patch", "-p1", "-i", "p.patch"], check=True)
    edited = Path("train.py").read_text()
    assert edited.count("use_cpu=True") == 2 and edited.count("bf16=True") == 1
    assert 'optim="adamw_torch_fused"' in edited
    assert f"steps {result['total_steps']}\n" in python(*result["optimized_command"][1:]).stdout


@needs("accelerate")
def test_steps_that_accelerate_holds_back_are_not_counted():
    seen = observed(
        textwrap.dedent("""\
        from accelerate import Accelerator
        import torch
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
        net = torch.nn.Linear(2, 1)
        loader = torch.utils.data.DataLoader(torch.randn(56, 2), 4)
        net, opt, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1), loader)
        for epoch in range(4):
            for x in loader:
                with accelerator.accumulate(net):
                    accelerator.backward(net(x).sum())
                    opt.step()
                    opt.zero_grad()
        """)
    )
    [framework] = seen.status.script.frameworks
    assert seen.total_steps == 4 * 5 and framework.call.stack[0].line == 3


def test_accelerates_launcher_is_read_as_torchrun():
    flags = "--num_machines 2 --machine_rank=1 --main_process_ip head --main_process_port 4000"
    found = find_membership(f"accelerate launch {flags} train.py --nnodes 9".split(), {})
    assert (found.nodes, found.index, found.address, found.port) == (2, 1, "head", 4000)
    assert find_membership(f"python train.py {flags}".split(), {}) is None


@pytest.mark.slow
@needs("hydra", "lightning")
def test_hydra_gets_overrides_for_the_lightning_trainer_that_it_builds():
    Path("config.yaml").write_text(
        "data: {num_workers: 0}\n"
        "trainer: {_target_: lightning.Trainer, max_epochs: 3, accumulate_grad_batches: 2}\n"
    )
    Path("train.py").write_text(
        textwrap.dedent("""\
        import hydra, lightning, torch
        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Linear(8, 8)
            def training_step(self, x):
                return self.net(x).float().square().mean()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.01)
        @hydra.main(".", "config", version_base=None)
        def main(cfg):
            rows = torch.randn(60, 8)
            loader = torch.utils.data.DataLoader(rows, 4, num_workers=cfg.data.num_workers)
            hydra.utils.instantiate(cfg.trainer).fit(Task(), loader)
        main()
        """)
    )
    result, _ = result_of("ladder", "--no-measure", "--opt", "workers=1,amp", *SCRIPT)
    assert result["header"]["Model"].startswith("Task (train.py:14)")
    assert (result["header"]["Framework"], result["total_steps"]) == ("Hydra, Lightning", 24)
    overrides = {"data.num_workers=1", "+trainer.precision=bf16-mixed"}
    assert set(result["optimized_command"][2:]) == overrides


@pytest.mark.parametrize(("accumulate", "warm_up"), [(1, 24), (4, 24), (8, 100), (4, 0)])
def test_ultralytics_steps_are_counted_through_the_warm_up(accumulate, warm_up):
    """Against its rule: the accumulation rises from 1, and a step is due once it is reached."""
    due, last = [], -1
    for batch in range(9 * 7):
        now = 1 + (accumulate - 1) * min(1, batch / warm_up) if warm_up else accumulate
        if batch - last >= round(now):
            due.append(last := batch)
    arguments = SimpleNamespace(nbs=16 * accumulate)
    trainer = SimpleNamespace(epochs=7, args=arguments, batch_size=16, accumulate=due[0] + 1)
    loop = SimpleNamespace(f_locals={"self": trainer, "nb": 9, "nw": warm_up, "ni": due[0]})
    assert ultralytics._count_steps(loop) == len(due)
