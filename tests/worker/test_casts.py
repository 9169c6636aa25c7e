import pytest
import torch
from torch import nn

from perfadvisor import Training
from perfadvisor.measure.numerics import harmful_casts
from perfadvisor.worker.checking.casts import watch_casts

RATES = 1e4 ** -torch.linspace(0, 1, 16)[None]


def waves(positions):
    return (positions[:, None] @ RATES).float().sin()


def protected_waves(positions):
    with torch.autocast("cpu", enabled=False):
        return waves(positions)


def masked(lowest):
    return torch.full((16, 16), lowest).triu(1).to(torch.bfloat16).softmax(-1)


def gaps(points):
    squares = points.square().sum(1)
    return squares[:, None] + squares - 2 * points @ points.T


HARMFUL = {
    "late positions": lambda: waves(torch.arange(30000.0, 30064)),
    "many positions": lambda: waves(torch.arange(4096.0)),
    "scaled positions": lambda: waves(torch.arange(8192.0) / 3.7),
    "in place": lambda: (torch.arange(4096.0)[:, None] @ RATES).sin_(),
    "into a table": lambda: torch.zeros(4096, 16).copy_(waves(torch.arange(4096.0))),
    "an offset": lambda: 2000 + torch.randn(64, 16),
    "cancellation": lambda: gaps(50 + torch.randn(16, 3)),
}
HARMLESS = {
    "noise": lambda: torch.randn(64, 16),
    "pixels": lambda: torch.randint(256, (64, 16)).float(),
    "a constant": lambda: torch.full((64, 16), 0.123),
    "few positions": lambda: waves(torch.arange(32.0)),
    "protected positions": lambda: protected_waves(torch.arange(30000.0, 30064)),
    "near-equal factors": lambda: (
        nn.Parameter(torch.ones(3, 16)).bfloat16()
        / torch.tensor([[0.229], [0.224], [0.225]]).bfloat16()
    ),
    "an empty one": lambda: torch.empty_like(torch.randn(64, 16).bfloat16()).fill_(1),
    "a mask": lambda: masked(torch.finfo(torch.float32).min),
    "random draws": lambda: torch.rand_like(torch.ones(64, 16).bfloat16()),
    "changed in place": lambda: (torch.randn(64, 16) @ torch.eye(16)).mul_(3),
}


class Net(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.features, self.head = features, nn.Linear(16, 4)

    def forward(self):
        return self.head(self.features())


def harm_in(model):
    watching = watch_casts(Training(torch.device("cpu"), "script", models=[model]))
    next(watching)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            output = model()
        output.sum().backward()
    finally:
        with pytest.raises(StopIteration) as done:
            next(watching)
    return harmful_casts(done.value.value)


@pytest.mark.parametrize("name", [*HARMFUL, *HARMLESS])
def test_only_a_cast_that_destroys_differences_is_harmful(name):
    torch.manual_seed(0)
    assert bool(harm_in(Net((HARMFUL | HARMLESS)[name]))) == (name in HARMFUL)


def test_the_line_and_the_module_are_named_and_the_baselines_own_cast_is_excused():
    [loss] = harm_in(Net(HARMFUL["late positions"]))
    assert (loss.site.line, loss.module) == (waves.__code__.co_firstlineno + 1, "Net")
    assert harm_in(Net(HARMFUL["an offset"]))[0].module == "head"
    assert not harmful_casts([loss], baseline_losses=[loss])
