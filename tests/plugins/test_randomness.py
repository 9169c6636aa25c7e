"""Quicker dropout and unchecked distributions must draw what torch would, in distribution."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from helpers import built_in, result_of
from torch.distributions import Normal
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from perfadvisor import Training


def script_training():
    return Training(torch.device("cpu"), "script", is_real_run=True)


@pytest.fixture
def fast_dropout():
    undo = (plugin := built_in("fast_dropout")).call("switch")
    plugin.call("model", training=script_training())
    yield undo
    undo()


def seeded(draw):
    torch.manual_seed(0)
    return draw()


@pytest.mark.parametrize("p", [1e-3, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_masks_have_the_right_rate_and_are_independent(fast_dropout, p, dtype):
    def draw():
        return torch.empty(1001, 999, dtype=dtype).T.bernoulli_(p).double().flatten()

    first, second = seeded(draw), draw()
    assert first.unique().tolist() == [0, 1]
    assert abs(first.mean() - p) < 4 * (p * (1 - p) / len(first)) ** 0.5
    for other in (second, first.roll(1), first.roll(1001)):
        assert abs(torch.corrcoef(torch.stack([first, other]))[0, 1]) < 0.005


def test_only_large_masks_of_the_default_generator_change_and_a_seed_repeats_them(fast_dropout):
    rows = torch.ones(2, 2, 128, 8)
    draws = {
        "large": lambda: functional.dropout(torch.ones(10_000)),
        "attention": lambda: functional.scaled_dot_product_attention(rows, rows, rows, None, 0.5),
        "small": lambda: functional.dropout(torch.ones(100)),
        "generator": lambda: torch.ones(10_000).bernoulli_(generator=torch.Generator()),
    }
    ours, again = ({name: seeded(draw) for name, draw in draws.items()} for _ in range(2))
    fast_dropout()
    assert all(ours[name].equal(again[name]) for name in draws)
    assert [name for name in draws if ours[name].equal(seeded(draws[name]))] == list(draws)[2:]


def test_checkpointing_draws_the_same_mask_again_and_vmap_its_own(fast_dropout):
    values = torch.ones(10_000, requires_grad=True)
    dropped = checkpoint(functional.dropout, values, use_reentrant=False)
    dropped.sum().backward()
    assert values.grad.equal(dropped)
    first, second = torch.vmap(functional.dropout, randomness="different")(torch.ones(2, 10_000))
    assert not first.equal(second)
    with pytest.raises(RuntimeError, match=r"in \[0, 1\]"):
        torch.ones(10_000).bernoulli_(1.5)


@pytest.mark.parametrize(
    ("call", "is_seen"),
    [
        ("F.dropout(x, 0.0) + F.dropout(x, training=False) + F.dropout(x[0, 0])", False),
        ("torch.nn.Dropout()(x)", True),
        ("F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)", True),
    ],
)
def test_a_ladder_sees_whether_the_model_has_a_large_dropout(call, is_seen):
    Path("train.py").write_text(
        "import torch, torch.nn.functional as F\nmodel = torch.nn.Linear(64, 64)\n"
        "optimizer = torch.optim.SGD(model.parameters())\nfor _ in range(50):\n"
        f" x = model(torch.ones(4, 64, 64))\n ({call}).mean().backward()\n optimizer.step()"
    )
    script = ["--allow-unprotected", "--", sys.executable, "train.py"]
    result, _ = result_of("ladder", "--no-measure", "--opt", "fast_dropout", *script)
    assert (result["rungs"][1]["reason"] != "the model has no large dropout") is is_seen


@pytest.mark.parametrize(
    ("handler", "refusal"),
    [
        ("except KeyError: pass", None),
        ("except Exception: raise", None),
        ("except Exception: sys.exit(1)", None),
        ("finally: pass\ntry: import absent\nexcept: pass", None),
        ("except (KeyError, ValueError): pass", "train.py:4"),
        ("except: pass", "train.py:4"),
        ("finally: pass\ntry: policy.sample()\nexcept: pass", "train.py:7"),
        ("finally: pass\ndef rollout():\n with suppress(ValueError): act()", "train.py:8"),
    ],
)
def test_distributions_stay_checked_if_the_script_catches_their_error(handler, refusal):
    file = Path("train.py").resolve()
    file.write_text(
        f"import torch\ndef act():\n torch.distributions.Normal(0.0, 1.0)\ntry:\n act()\n{handler}"
    )
    plugin, training = built_in("validate_args_off"), script_training()
    with plugin.call("watch", training=training):
        runpy.run_path(str(file))
    reason = plugin.call("unavailable", training=training)
    assert refusal in reason if refusal else reason is None


def test_unchecked_distributions_give_the_same_samples_and_the_checks_come_back():
    plugin, sample = built_in("validate_args_off"), lambda: Normal(torch.zeros(9), 1).sample()
    expected, undo = seeded(sample), plugin.call("switch")
    plugin.call("setup")
    assert plugin.call("in_effect") and seeded(sample).equal(expected)
    Normal(0.0, -1.0)
    undo()
    with pytest.raises(ValueError, match="scale"):
        Normal(0.0, -1.0)
