"""A real run ends as the script does alone, whatever the script does late."""

from pathlib import Path

import pytest
import torch
from helpers import python

SOURCE = """\
import sys, torch, perfadvisor
from torch import nn

torch.manual_seed(0)
torch.compiler.set_stance(force_backend="aot_eager")  # generating code takes half a minute
perfadvisor.apply(*sys.argv[2:])

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Linear(16, 1)
        self.extra = nn.Parameter(torch.ones(()))
        self.table = nn.Parameter(torch.ones(2, 2))

    def forward(self, x, late):
        x = self.norm(self.conv(x)).tanh()
        {inside}
        return {{"score": self.head(x.flatten(1))}}

net = Net()
optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
for step in range(8):
    x, late = torch.randn(4, 2, 4, 4, requires_grad=True), step >= 4
    optimizer.zero_grad(set_to_none=False)
    loss = net(x, {told})["score"].square().mean()
    if late:
        {late}
    else:
        loss = loss * net.extra
    loss.backward()
    optimizer.step()
torch.save(net.state_dict(), sys.argv[1])
"""
PENALTY = "loss = loss + torch.autograd.grad(loss, {}, create_graph=True)[0].square().sum()"
CASES = {
    "slope of the inputs": ("compile", "create_graph", {"late": PENALTY.format("x")}),
    "slope of a weight, past a graph break": (
        "compile",
        "create_graph",
        {"late": PENALTY.format("net.conv.weight"), "inside": "print(end='')"},
    ),
    "second pass": ("compile", "retain_graph", {"late": "loss.backward(retain_graph=True)"}),
    "new hook": (
        "compile",
        "hook",
        {"late": "net.head.register_forward_hook(lambda layer, _, output: output / 2)"},
    ),
    "view of an activation": ("nhwc", "view", {"inside": "late and x.view(4, -1)"}),
    "write through a view": ("nhwc", "view", {"late": "net.conv.weight.data.view(-1)[:9] = 0"}),
    "unused weight": ("set_to_none", "no gradient", {}),
    "sparse gradient": (
        "fused_sgd",
        "sparse",
        {"late": "loss = loss + torch.embedding(net.table, torch.tensor(0), sparse=True).sum()"},
    ),
    "numpy": ("amp", "16 bits", {"inside": "late and x.detach().numpy()"}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_falls_back_with_one_warning(case):
    name, cause, lines = CASES[case]
    told = "late" if "late" in lines.get("inside", "") else "False"
    Path("train.py").write_text(SOURCE.format(**{"inside": "", "late": "pass"} | lines, told=told))
    python("train.py", "alone.pt")
    said = python("train.py", "with.pt", name).stderr
    [warning] = [line for line in said.splitlines() if line.startswith("perfadvisor:")]
    assert f"{name} falls back" in warning and cause in warning
    alone, ours = torch.load("alone.pt"), torch.load("with.pt")
    names = [key for key in alone if name != "amp" or "weight" in key]
    tolerance = 0.03 if name == "amp" else 1e-4
    torch.testing.assert_close(
        *([s[n] for n in names] for s in (ours, alone)), atol=tolerance, rtol=0
    )


def test_a_fused_optimizer_follows_weights_that_are_unfrozen_late():
    late = "net.conv.requires_grad_(); net.norm.requires_grad_(False)"
    source = SOURCE.format(inside="", late=late, told="False")
    Path("train.py").write_text(
        source.replace("net = Net()", "net = Net(); net.conv.requires_grad_(False)")
    )
    python("train.py", "alone.pt")
    assert "falls back" not in python("train.py", "with.pt", "fused_sgd").stderr
    torch.testing.assert_close(torch.load("with.pt"), torch.load("alone.pt"))


CURRICULUM = """\
import sys, torch, perfadvisor
perfadvisor.apply(*sys.argv[1:])
class Rows:
    level = 0
    def __len__(self): return 6
    def __getitem__(self, index): return torch.tensor([10.0 * self.level + index])
model, loader = torch.nn.Linear(1, 1), torch.utils.data.DataLoader(Rows())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(4):
    loader.dataset.level += 1
    for rows in loader:
        model(rows).sum().backward()
        optimizer.step()
        loader.dataset.level += int(rows) == 32
        print(int(rows), loader.num_workers)
"""


def test_workers_fall_back_only_for_a_change_within_an_epoch():
    Path("train.py").write_text(CURRICULUM)
    alone, ours = python("train.py"), python("train.py", "workers=2")
    assert ours.stdout.split()[::2] == alone.stdout.split()[::2]
    assert ours.stdout.split()[1::2] == ["2"] * 18 + ["0"] * 6
    assert ours.stderr.count("workers falls back: the script changed Rows") == 1
