"""Under default settings, nothing is handed over or applied that trains otherwise."""

import sys
from pathlib import Path

import pytest
import torch
from fake_worker import World
from helpers import perfadvisor, python, result_of, rungs_of, squeezed, write_plugin

from perfadvisor.measure.sources import SourceChanged, Sources
from perfadvisor.registry.selection import select, select_all, select_defaults
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.toolkit.datasets import first_change, max_batch_growth, state_of

CHECK = ["ladder", "--no-measure", "--allow-unprotected", "--opt"]
SCRIPT = ["--", sys.executable, "train.py"]
LABELLED = """\
import numpy as np, torch
class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.labels = np.zeros((2**23,), "float32")
        self.notes = [{{"label": 0}} for _ in range(40)]
    def __len__(self):
        return 16
    def __getitem__(self, index):
        return torch.ones(4), float(self.labels[-1] + self.notes[-1]["label"])
    def relabel(self, label):
        self.labels[-1] = label
def clear(given):
    given[:] = 0
rows = Rows()
loader = torch.utils.data.DataLoader(rows, 4, num_workers={workers})
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range({epochs}):
    {each_epoch}
    for step, (x, labels) in enumerate(loader):
        print(int(labels[0]), end=" ")
        (model(x) - labels).square().mean().backward()
        for weight in model.parameters():
            weight.data.mul_(0.99)
        optimizer.step()
        {each_step}
"""


def labelled(each_epoch="pass", each_step="pass", workers=1, epochs=3):
    Path("train.py").write_text(LABELLED.format(**locals()))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("persistent_workers", {"each_epoch": "rows.labels[-1] = epoch"}),
        ("persistent_workers", {"each_epoch": "rows.notes[-1]['label'] = epoch"}),
        ("workers=2", {"each_step": "rows.relabel(step + epoch)", "workers": 0}),
        ("prefetch", {"each_step": "rows.labels[-1] += step == 2", "workers": 0}),
    ],
)
def test_a_real_run_sees_a_change_in_a_large_array_or_far_down_a_list(name, change):
    labelled(**change)
    done = perfadvisor("run", "--opt", name, *SCRIPT)
    assert done.stdout == python("train.py").stdout and "falls back" in done.stderr


@pytest.mark.parametrize(
    ("name", "change", "line"),
    [
        ("persistent_workers", {"each_epoch": "epoch > 50 and rows.relabel(1)"}, 11),
        ("workers", {"each_step": "if epoch > 50: rows.labels[0] = 1", "workers": 0}, 26),
        ("workers", {"each_epoch": "rows.relabel(epoch)", "workers": 0}, None),
        ("persistent_workers", {"each_epoch": "epoch > 50 and clear(rows.labels)"}, 13),
        ("persistent_workers", {"each_epoch": "epoch > 50 and setattr(rows, 'notes', [])"}, 19),
        ("persistent_workers", {}, None),
    ],
)
def test_no_edit_is_offered_that_would_miss_a_change_in_a_late_epoch(name, change, line):
    labelled(**change, epochs=99)
    rung = rungs_of(result_of(*CHECK, name, *SCRIPT)[0])[name]
    assert f"train.py:{line} changes the data set" in rung["reason"] if line else rung["kept"]


def test_an_option_that_loads_other_samples_is_withheld():
    Path("train.py").write_text("""\
import argparse, torch
parser = argparse.ArgumentParser()
parser.add_argument("--workers", type=int, default=0)
count = parser.parse_args().workers
rows = torch.rand(2, 40960, 8)[min(count, 1)]
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for x in torch.utils.data.DataLoader(rows, 2048, num_workers=count):
    optimizer.zero_grad()
    (model(x) - 5).square().mean().backward()
    optimizer.step()
""")
    result, done = result_of(*CHECK, "workers=2", *SCRIPT)
    assert "--workers" not in result["optimized_command"]
    assert "it loads different samples" in squeezed(done.stderr)


def test_under_fp16_an_overflow_moves_no_weight_and_leaves_the_statistics_finite():
    Path("train.py").write_text("""\
import torch
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
for step in range(30):
    def closure():
        optimizer.zero_grad()
        model(torch.randn(16, 8) * (1e6 if step == 20 else 1)).square().mean().backward()
    before = model[0].weight.clone()
    optimizer.step(closure)
    if step in (20, 29):
        print(torch.equal(before, model[0].weight), bool(model[1].running_var.isfinite().all()))
""")
    assert perfadvisor("run", "--opt", "amp=fp16", *SCRIPT).stdout == "True True\nFalse True\n"


@pytest.mark.parametrize("name", ["amp", "bf16"])
def test_no_16_bit_value_reaches_the_script_by_a_hook_or_an_attribute(name):
    Path("train.py").write_text("""\
import torch
class Net(torch.nn.Sequential):
    def forward(self, x):
        self.hidden, self.all = self[0](x), [x @ x.T]
        self.inside = self.all[0].dtype
        return self[1](self.hidden)
model, seen = Net(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)), []
model[1].register_forward_hook(lambda layer, given, output: seen.append(output.mul_(0.5)))
model[0].register_forward_hook(lambda layer, given, output: output.retain_grad())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(3):
    (output := model(torch.ones(2, 4))).sum().backward()
    optimizer.step()
assert torch.equal(output, seen[-1]) and model.hidden.grad is not None
print(model.inside, *{each.dtype for each in (model.hidden, *model.all, *seen)})
""")
    assert perfadvisor("run", "--opt", name, *SCRIPT).stdout == "torch.bfloat16 torch.float32\n"
    Path("train.py").write_text(Path("train.py").read_text().replace("range(3)", "range(99)"))
    assert result_of(*CHECK, name, "--patch", "p", *SCRIPT)[0]["left_to_run"] == [name]


def test_sliding_windows_are_watched_with_no_copy():
    series = torch.zeros(10**6)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(series.unfold(0, 10**5, 1)))
    before = state_of(loader)
    assert first_change(before, state_of(loader)) is None
    series[-1] = 1
    assert first_change(before, state_of(loader))


def test_checkpointing_off_plans_for_the_longest_batch():
    def growth(*lengths):
        return max_batch_growth(torch.utils.data.DataLoader([{"ids": [0] * n} for n in lengths], 2))

    assert (growth(*[8] * 50), growth(*[8] * 49, 400)) == (1, 50)


def test_what_may_go_wrong_late_is_tried_or_written_only_if_it_is_named():
    plugins = [
        PluginInfo(name="risky", location="a", unless_named="skip"),
        PluginInfo(name="guarded", location="b", unless_named="no_edit", own_options=["on=true"]),
    ]
    for chosen in (select_defaults(plugins, "script"), select_all(plugins, ["all"])):
        assert [(plugin.name, plugin.own_options) for plugin in chosen] == [("guarded", ())]
    assert select(plugins, ["risky", "guarded"]) == plugins


def test_an_interrupted_ladder_recommends_no_stack_that_was_not_checked_together():
    world, seen = World({"a": 0.8, "b": 0.5}), []
    plugins = [PluginInfo(name=name, location=name) for name in "ab"]
    result = world.climb(plugins, on_rung=lambda _: seen.append(world.result.recommended))
    assert (seen, result.recommended) == ([["a"], ["a"]], ["a", "b"])  # b was timed on top of a
    world.climb(plugins, each=True, on_rung=lambda _: seen.append(world.result.recommended))
    assert seen[2:] == [["a"], ["b"]]


def test_a_result_names_the_modules_configs_and_plugins_that_ran():
    labelled(epochs=99)
    source = Path("train.py").read_text()
    Path("train.py").write_text("open('settings.yaml').read()\nimport own\n" + source)
    Path("own.py").touch(), Path("settings.yaml").touch(), Path("unused.py").touch()
    result, _ = result_of(*CHECK, "mine", "--plugin", write_plugin("mine"), *SCRIPT)
    own = {file for file in result["sources"] if not Path(file).is_absolute()}
    assert own == {"train.py", "own.py", "settings.yaml", "mine.py"}


def test_an_edit_while_it_is_measured_is_noticed():
    Path("a.py").write_text("lr = 1")
    (sources := Sources()).add(["a.py"])
    sources.require_unchanged()
    Path("a.py").write_text("lr = 2")
    with pytest.raises(SourceChanged, match=r"a\.py was changed"):
        sources.require_unchanged()
