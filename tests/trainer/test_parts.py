import random

import pytest
import torch
from helpers import make_config, make_trainer
from perfadvisor_plugins.precision import loss_scaling

from perfadvisor.errors import BadInput
from perfadvisor.results.training import Epoch
from perfadvisor.trainer import checkpoints, state
from perfadvisor.trainer.loop import Loop
from perfadvisor.trainer.messages import TrainPlan, TrainTarget
from perfadvisor.trainer.out_folder import OutFolder
from perfadvisor.trainer.resuming import resume
from perfadvisor.trainer.schedule import learning_rate
from perfadvisor.workload.images import read_split
from perfadvisor.workload.peers import Peers
from perfadvisor.workload.placement import place
from perfadvisor.workload.target import SavedData

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def train(arrays, out, steps, *plugins, resume_from=None, **settings):
    """In this process. Returns the loop, and what it said."""
    settings = {"batch_size": 32, "log_to_tensorboard": False} | settings
    trainer, notices = make_trainer(arrays, *plugins, **settings), []
    out.mkdir(exist_ok=True)
    placement, data = place("cpu", None, 0, 1), SavedData(str(arrays), "", 230, 100, None, False)
    plan = TrainPlan(str(out), steps, resume_from and str(resume_from))
    target = TrainTarget(trainer.config, placement, data, plan=plan, optimizations=list(plugins))
    peers = Peers(placement, 0)
    progress = resume(target, trainer, peers, notices.append)
    loop = Loop(target, trainer, peers, progress, lambda _: None, out / "stop")
    loop.run()
    return loop, " ".join(notices)


def sha(loop):
    return state.weights_sha256(loop.trainer)


def test_the_plateau_schedule_is_torchs_after_the_warm_up():
    config = make_config(lr=1, lr_warmup_epochs=4, plateau_patience=2)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.2, patience=2)
    draw, history, blank = random.Random(0), [], dict.fromkeys(Epoch.model_fields, 0)
    for epoch in range(25):
        expected = (epoch + 1) / 4 if epoch < 4 else optimizer.param_groups[0]["lr"]
        assert learning_rate(config, epoch + 0.5, history) == pytest.approx(expected)
        history.append(Epoch(**blank | {"epoch": epoch + 1, "valid_loss": draw.random()}))
        if epoch >= 4:
            theirs.step(history[-1].valid_loss)
    assert expected < 0.01


def test_the_piecewise_schedule_moves_with_every_step():
    config = make_config(lr=0.04, schedule="piecewise")
    rates = [learning_rate(config, epochs, []) for epochs in (0, 0.5, 4, 14, 24, 30)]
    assert rates == pytest.approx([0, 0.005, 0.04, 0.02, 0, 0])


@pytest.mark.parametrize("size", [1, 7, 128])
def test_validation_is_the_mean_over_images_whatever_the_batch(arrays, tmp_path, size):
    loop, _ = train(arrays, tmp_path, 2, valid_batch_size_per_gpu=size)
    score, config = loop.validate(), loop.config
    assert loop.trainer.model.training
    pixels, labels = map(torch.tensor, read_split(arrays, "test-"))
    images = ((pixels / 255 - torch.tensor(config.mean)) / torch.tensor(config.std)).movedim(3, 1)
    outputs = loop.trainer.model.eval()(images).detach()
    assert (score.samples, score.top1) == (26, int((outputs.argmax(1) == labels).sum()) / 26)
    assert score.loss == pytest.approx(float(torch.nn.functional.cross_entropy(outputs, labels)))


def test_an_epochs_loss_is_over_all_its_images_the_short_batch_too(arrays, tmp_path):
    settings = {"drop_last": False, "batch_size": 100, "lr": 0.1}
    plain = make_trainer(arrays, **settings)
    losses = [float(plain.step()) * plain.batch_size for _ in range(3)]
    [epoch] = train(arrays, tmp_path, 3, **settings)[0].progress.history
    assert (plain.batch_size, epoch.train_loss) == (30, pytest.approx(sum(losses) / 230))


@pytest.mark.slow
def test_a_resume_is_exact_with_dropout_a_loss_scale_and_another_count_of_workers(arrays, tmp_path):
    def run(out, steps, **settings):
        return train(arrays, tmp_path / out, steps, model="squeezenet1_1", lr=0.01, **settings)[0]

    whole = run("whole", 10)
    for steps, workers in ((3, 1), (7, 0), (10, 2)):
        resumed = run("parts", steps, workers=workers)
    assert sha(resumed) == sha(whole)
    assert resumed.progress.history[0].train_top1 == whole.progress.history[0].train_top1
    first = train(arrays, tmp_path / "half", 1, "amp=fp16", batch_size=2)[0]
    loss_scaling._scalers[first.trainer.stack.training].update(64.0)
    first._save()
    second = train(arrays, tmp_path / "half", 2, "amp=fp16", batch_size=2)[0]
    assert loss_scaling._scalers[second.trainer.stack.training].get_scale() == 64


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("before", "after"),
    [([], ["nhwc", "fused_sgd"]), (["nhwc", "fused_sgd"], []), (["nhwc"], ["fused_sgd"])],
)
def test_a_resume_under_other_optimizations_takes_the_same_step(
    arrays, tmp_path, monkeypatch, before, after, device
):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    train(arrays, tmp_path / "a", 2, *before, device=device)
    start = tmp_path / "a/checkpoints/step-00000002.pt"
    same, other = (
        train(arrays, tmp_path / out, 3, *stack, resume_from=start, device=device)[0].trainer
        for out, stack in (("b", before), ("c", after))
    )
    for ours, expected in zip(other.parameters, same.parameters, strict=True):
        momentum = same.optimizer.state[expected]["momentum_buffer"]
        # A flipped ReLU moves it by about 1%; momentum read in the wrong layout, by about 100%.
        error = other.optimizer.state[ours]["momentum_buffer"] - momentum
        assert error.norm() < 0.05 * momentum.norm()
        assert (ours - expected).norm() < 0.05 * same.config.lr * momentum.norm()
    assert bool(other.optimizer.param_groups[0]["fused"]) == ("fused_sgd" in after)


def test_o2_saves_its_masters_under_the_plain_names(arrays, tmp_path):
    half = train(arrays, tmp_path, 1, "amp_o2=bf16", batch_size=2)[0]
    saved = torch.load(tmp_path / "checkpoints/step-00000001.pt", weights_only=True)
    plain = make_trainer(arrays)
    plain.model.load_state_dict(saved["model"])
    assert saved["version"] == 1 and state.weights_sha256(plain) == sha(half)
    assert not torch.equal(plain.parameters[0], plain.parameters[0].bfloat16().float())


@pytest.mark.slow
def test_the_latest_three_and_the_best_three_are_kept(arrays, tmp_path):
    loop, _ = train(arrays, tmp_path, 13, batch_size=100, checkpoint_every=3)
    folder = OutFolder(tmp_path)
    assert folder.saved() == [folder.file_for(steps) for steps in (13, 12, 10)]
    ranked = sorted(loop.progress.history, key=lambda epoch: -epoch.valid_top1)
    assert set(folder.saved("best")) == {folder.file_for(e.steps, "best") for e in ranked[:3]}


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.write_bytes(b"PK")])
def test_a_damaged_checkpoint_falls_back_and_says_so(arrays, tmp_path, damage):
    whole = train(arrays, tmp_path, 4, checkpoint_every=2)[0]
    damage(OutFolder(tmp_path).saved()[0])
    again, said = train(arrays, tmp_path, 4, checkpoint_every=2)
    assert "step-00000004.pt is damaged" in said and "Resuming at step 2" in said
    assert sha(again) == sha(whole)
    for path in OutFolder(tmp_path).saved():
        damage(path)
    with pytest.raises(BadInput, match="no intact checkpoint before it"):
        train(arrays, tmp_path, 4)


def test_going_back_in_the_same_folder_loses_nothing_and_happens_once(arrays, tmp_path):
    train(arrays, tmp_path, 4, checkpoint_every=2)
    start = OutFolder(tmp_path).file_for(2)
    assert "Resuming at step 2" in train(arrays, tmp_path, 3, resume_from=start)[1]
    assert len(OutFolder(tmp_path / "earlier-1").saved()) == 2
    (copy := tmp_path / "checkpoints/step-final.pt").write_bytes(start.read_bytes())
    assert "Resuming at step 3" in train(arrays, tmp_path, 5, resume_from=start)[1]
    assert copy.exists()


def test_a_checkpoint_that_cannot_be_used_is_refused(arrays, tmp_path):
    train(arrays, tmp_path / "a", 1)
    ours = OutFolder(tmp_path / "a").file_for(1)
    torch.save({"weight": torch.ones(1)}, tmp_path / "foreign.pt")
    torch.save(checkpoints.read(ours) | {"version": 2}, tmp_path / "newer.pt")
    for file, message in (
        (ours, "does not fit this model"),
        (tmp_path / "foreign.pt", "did not write it"),
        (tmp_path / "newer.pt", "Upgrade perfadvisor"),
    ):
        with pytest.raises(BadInput, match=message):
            train(arrays, tmp_path / "b", 2, resume_from=file, model="squeezenet1_1")


def test_the_step_time_is_of_one_set_of_optimizations(arrays, tmp_path):
    train(arrays, tmp_path, 4)
    timing = train(arrays, tmp_path, 7, "nhwc")[0].progress.timing
    assert (timing.optimizations, timing.steps, timing.samples) == (["nhwc"], 2, 64)
