"""The code for GPUs, run on a simulated one. None of this counts as a run on a GPU."""

import itertools
import sys
from pathlib import Path

import fake_gpu
import pytest
import torch
from helpers import result_of, rungs_of, write_plugin

from perfadvisor import Training
from perfadvisor.worker import devices
from perfadvisor.worker.clock import Clock

COMMAND = ["--allow-unprotected", "--", sys.executable, "train.py"]
KERNEL_MS = 20
SCRIPT = """
import torch, fake_gpu
fake_gpu.install()
class Net(torch.nn.Linear):
    def forward(self, inputs):
        activations = fake_gpu.Buffer({gib} * fake_gpu.GIB * len(inputs) / 16)
        fake_gpu.launch({ms} / 1000)
        return super().forward(inputs)
torch.manual_seed(0)
model = Net(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for epoch in range(30):
    for inputs in torch.utils.data.DataLoader(torch.randn(16000, 4), 16):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), inputs[:, :1]).backward()
        optimizer.step()
"""


def write_script(gib):
    Path("train.py").write_text(SCRIPT.format(gib=gib, ms=KERNEL_MS))


def plugin(name, time=1.0, memory=1.0):
    """Write a plugin that changes only the GPU's work, which the host sees only by waiting."""
    body = f"""
        @hookimpl
        def perfadvisor_setup():
            import sys
            if gpu := sys.modules.get("fake_gpu"):
                gpu.State.time_factor *= {time}
                gpu.State.memory_factor *= {memory}
    """
    return ["--plugin", write_plugin(name, body, "changes='nothing'")]


@pytest.fixture
def simulated(monkeypatch):
    fake_gpu.install(monkeypatch)
    yield
    monkeypatch.undo()
    devices.device_of.cache_clear()


def timed_block():
    """Time 20 ms of kernels, with 200 ms queued before them and 200 ms in a pause."""
    clock = Clock(Training(torch.device("cpu"), "script"))
    fake_gpu.launch(0.2)
    clock.start(by_phase=True)
    clock.switch("forward")
    fake_gpu.launch(0.01)
    clock.pause("validation")
    fake_gpu.launch(0.2)
    clock.resume()
    fake_gpu.launch(0.01)
    timing = clock.stop()
    return timing.seconds - timing.pauses[0][1], timing.phases["forward"]


@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize("removed", [None, 0, 1, 2, 3])
def test_each_of_the_clocks_synchronisations_is_needed(monkeypatch, removed):
    # The clock is simulated too, so that the result does not depend on this machine's speed.
    now, calls, wait = [0.0], itertools.count(), fake_gpu.FakeGpu.synchronize
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    monkeypatch.setattr("time.sleep", lambda seconds: now.__setitem__(0, now[0] + seconds + 1e-9))
    monkeypatch.setattr(fake_gpu.State, "busy_until", 0.0)
    monkeypatch.setattr(
        fake_gpu.FakeGpu, "synchronize", lambda gpu: next(calls) == removed or wait(gpu)
    )
    try:
        is_right = timed_block() == pytest.approx((0.02, 0.02), abs=1e-6)
    except RuntimeError:
        is_right = False
    assert is_right is (removed is None)


def test_a_ladder_times_the_queue_and_survives_a_rung_that_runs_out_of_memory():
    write_script(gib=1)
    plugins = [*plugin("greedy", memory=20), *plugin("quick", time=0.25)]
    result, _ = result_of("ladder", *plugins, "--opt", "greedy,quick", "--budget", 12, *COMMAND)
    rungs = rungs_of(result)
    assert result["environment"]["device"] == "cuda"
    assert rungs["greedy"]["verdict"] == "failed" and "out of memory" in rungs["greedy"]["reason"]
    # The host's own work is the same in both, and a kernel cannot take less than its time.
    assert rungs["baseline"]["step_ms"] >= KERNEL_MS and rungs["quick"]["speedup"]["value"] > 1.5
    assert rungs["baseline"]["peak_memory_bytes"] == fake_gpu.GIB


def test_optimize_on_a_gpu_that_is_80_percent_full_runs_one_worker_at_a_time():
    write_script(gib=8)
    result, _ = result_of("optimize", *plugin("quick", time=0.25), "--opt", "quick", *COMMAND)
    assert result["recommended"] == ["quick"] and not result["dropped"]
    assert any("do not fit in memory together" in warning for warning in result["warnings"])
    assert result["peak_memory_bytes"] == {"before": 8 * fake_gpu.GIB, "after": 8 * fake_gpu.GIB}


@pytest.mark.slow
def test_a_rung_that_fits_only_alone_is_retried_alone():
    write_script(gib=3)
    flags = [*plugin("large", time=0.25, memory=2.6), "--opt", "large"]
    result, _ = result_of("ladder", *flags, *COMMAND)
    assert rungs_of(result)["large"]["verdict"] == "faster"
    assert any("together ran out of memory" in warning for warning in result["warnings"])


@pytest.mark.slow
def test_no_result_goes_past_90_percent_of_the_device():
    write_script(gib=8)
    result, _ = result_of("optimize", *plugin("large", 0.25, 1.2), "--opt", "large", *COMMAND)
    assert result["recommended"] == [] and "too much memory" in result["dropped"]["large"]


@pytest.mark.slow
def test_advise_reads_the_allocators_history():
    write_script(gib=2)
    result, _ = result_of("advise", "--budget", 8, *COMMAND)
    memory = result["memory"]
    assert memory["peak_bytes"] == memory["activations"] == 2 * fake_gpu.GIB
    assert (memory["phase"], memory["lines"][0]["where"]["line"]) == ("forward", 6)
    assert result["step_ms"] >= KERNEL_MS * 0.99


def test_advise_explains_cudas_out_of_memory_error():
    write_script(gib=16)
    result, _ = result_of("advise", *COMMAND)
    [finding] = result["findings"]
    assert finding["id"] == "out_of_memory" and result["memory"]["asked_bytes"] == 16 * fake_gpu.GIB
    assert "A batch of 8 fits" in finding["evidence"] and "about 16.0 GiB" in finding["evidence"]
    assert "raise torch.OutOfMemoryError" in str(finding["where"])


@pytest.mark.slow
def test_a_script_that_does_not_fit_is_made_to_fit_the_device():
    write_script(gib=16)
    result, _ = result_of("optimize", *COMMAND)
    assert "micro_batches" in result["recommended"] and result["numerics"] == "same"
    assert result["peak_memory_bytes"] == {"before": None, "after": 8 * fake_gpu.GIB}
