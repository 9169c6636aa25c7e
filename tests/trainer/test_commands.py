import csv
import json
import signal
from pathlib import Path

import pytest
from helpers import (
    SMALL,
    children_of_this_test,
    perfadvisor,
    result_of,
    squeezed,
    start_python,
    wait_for,
    write_plugin,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

# It holds a run still at a chosen step, or inside a save, until the test has sent its signal.
HOLD = """
    import pathlib

    def hold(where):
        if os.environ.get("HOLD") == where and not os.path.exists("go"):
            pathlib.Path("held").touch()
            while not os.path.exists("go"):
                time.sleep(0.02)

    steps = 0

    @hookimpl
    def perfadvisor_phase(name):
        global steps
        steps += name == "step"
        hold(f"step {steps}")

    @hookimpl
    def perfadvisor_setup():
        fsync = os.fsync
        os.fsync = lambda file: (hold(f"saving {steps}"), fsync(file))
"""


@pytest.mark.slow
def test_signals_at_any_moment_end_in_the_weights_of_an_unbroken_run(images, monkeypatch):
    flags = ["--model", "convnet", "--device", "cpu", "--gpus", 2, "--workers", 1, "--data", images]
    flags += ["--batch-size", 32, "--steps", 16, "--set", "checkpoint_every=3"]
    flags += ["--set", "valid_batch_size_per_gpu=5", "--set", "histograms=yes"]
    flags += ["--plugin", write_plugin("hold", HOLD), "--opt", "hold", "--target-accuracy", "1%"]
    whole, done = result_of("train", "--out", "whole", *flags)
    assert (whole["steps"], whole["valid_samples"], whole["complete"]) == (16, 26, True)
    assert whole["target_reached"]["steps"] == 7 and "Target 1%" in done.stdout

    def start_and_hold(where, cold=False):
        Path("held").unlink(missing_ok=True)
        monkeypatch.setenv("HOLD", where)
        process = start_python("-m", "perfadvisor", "train", "--out", "parts", *flags, cold=cold)
        wait_for(lambda: Path("held").exists() or process.poll() is not None)
        return process

    start_and_hold("saving 6").kill()
    wait_for(lambda: not children_of_this_test())
    assert list(Path("parts/checkpoints").glob(".perfadvisor-*"))

    process = start_and_hold("step 7", cold=True)
    for child in children_of_this_test():  # as Slurm does
        child.send_signal(signal.SIGTERM)
    Path("go").touch()
    assert process.wait(120) == 143
    stopped = json.loads(Path("parts/result.json").read_text())
    assert not stopped["complete"] and 10 <= stopped["steps"] < 16
    assert Path(f"parts/checkpoints/step-{stopped['steps']:08}.pt").exists()

    resumed, done = result_of("train", "--out", "parts", *flags)
    assert f"Resuming at step {stopped['steps']}" in done.stderr
    assert resumed["weights_sha256"] == whole["weights_sha256"]
    assert resumed["valid_top1"] == whole["valid_top1"]
    assert not list(Path("parts").rglob(".perfadvisor-*"))
    rows = list(csv.DictReader(Path("parts/metrics.csv").read_text().splitlines()))
    losses = [epoch["train_loss"] for epoch in whole["epochs"]]
    assert [float(row["train_loss"]) for row in rows] == pytest.approx(losses)
    board = EventAccumulator("parts/tensorboard").Reload()
    tags = {"loss/train", "loss/valid", "acc1/train", "acc1/valid", "learning_rate"}
    assert (
        set(board.Tags()["scalars"]) == tags and "gradients/0.weight" in board.Tags()["histograms"]
    )
    assert [each.value for each in board.Scalars("loss/train")] == pytest.approx(losses)

    done = perfadvisor("train", "--out", "parts", *flags, "--set", "lr=0.5", code=2)
    assert "lr was 0.05 and is now 0.5" in done.stderr
    assert "train" in perfadvisor("compare", "whole", "parts").stdout


def test_a_folder_with_another_programs_files_is_left_alone(images):
    Path("metrics.csv").write_text("mine")
    done = perfadvisor("train", "--out", ".", *SMALL, "--data", images, code=2)
    assert "would be overwritten" in done.stderr and Path("metrics.csv").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("--device cpu --gpus 4 --batch-size 40 --set augment=no", id="replicas"),
        pytest.param("--device cuda --gpus 4 --opt amp,nhwc,fused_sgd", marks=pytest.mark.gpu),
    ],
)
def test_check_resume_finds_four_replicas_identical(images, flags):
    common = ["--model", "convnet", "--data", images, "--crash-at", "4,8", "--batch-size", 40]
    result, done = result_of("check-resume", *common, *flags.split())
    assert result["identical"] and "identical" in done.stdout
    assert result["crashes"] == [{"step": 4, "resumed_at": 2}, {"step": 8, "resumed_at": 6}]


def test_check_resume_names_the_first_step_of_a_plugin_that_forgets_its_state(images):
    body = """
        calls = 0

        @hookimpl
        def perfadvisor_backward(loss):
            global calls
            calls += 1
            (loss * calls).backward()
            return True
    """
    flags = [*SMALL, "--data", images, "--plugin", write_plugin("p", body), "--opt", "p"]
    result, done = result_of("check-resume", *flags, "--crash-at", 6, code=1)
    assert (result["first_difference"]["step"], result["identical"]) == (5, False)
    assert "first at step 5, in the gradient norm" in done.stderr


@pytest.mark.slow
def test_scale_names_a_planted_straggler_and_is_no_result_on_shared_cores(images):
    body = """
        @hookimpl
        def perfadvisor_batch(training):
            time.sleep(0.3 * training.rank)
    """
    flags = [*SMALL, "--data", images, "--plugin", write_plugin("lag", body), "--opt", "lag"]
    result, done = result_of("scale", "--gpus", "1,2", *flags)
    rows = [(r["kind"], r["ranks"], r["batch_size"], r["slowest_rank"]) for r in result["rows"]]
    assert rows == [
        ("weak", 1, 8, None),
        ("weak", 2, 16, 1),
        ("strong", 1, 8, None),
        ("strong", 2, 8, 1),
    ]
    weak = result["rows"][1]
    assert weak["efficiency"]["value"] == pytest.approx(weak["speedup"]["value"] / 2)
    assert weak["all_reduce_share"] > 0.2 and not weak["is_scaling_result"]
    assert "not a scaling result" in squeezed(done.stdout)
