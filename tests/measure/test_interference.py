"""NVML is faked here: it stands for absent hardware."""

import subprocess
import sys
import time
from functools import partial

import pynvml
import pytest

from perfadvisor.measure import interference
from perfadvisor.measure.blocks import BlockSize, block_size_for
from perfadvisor.protocol import Gpu, Status
from perfadvisor.worker import process


@pytest.fixture
def gpu(monkeypatch):
    def install(processes, reasons):
        answers = {
            "nvmlInit": None,
            "nvmlShutdown": None,
            "nvmlDeviceGetHandleByUUID": "handle",
            "nvmlDeviceGetComputeRunningProcesses": processes,
            "nvmlDeviceGetCurrentClocksEventReasons": reasons,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(pynvml, name, lambda *_, answer=answer: answer)

    return install


def gpu_warnings():
    monitor = interference.Monitor()
    monitor.gpu_uuids = {"GPU-0"}
    monitor.before_pair()
    with monitor.during([]):
        pass
    return [warning for warning in monitor.warnings() if "GPU" in warning]


def test_a_shared_and_hot_gpu_is_reported_with_remedies(gpu):
    gpu(["other"], 0x20)
    shared, hot = gpu_warnings()
    assert "1 other process" in shared and "CUDA_VISIBLE_DEVICES" in shared
    assert "heat" in hot and "-lgc" in hot


def test_a_slice_of_a_gpu_is_found_too(gpu, monkeypatch):
    def only_a_slice(uuid):
        if not uuid.startswith("MIG-"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    gpu(["other"], 0)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", only_a_slice)
    assert len(gpu_warnings()) == 1


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/cpu.max": "100000 100000", "job/step/cpu.max": "max 100000"}),
        (
            "4:cpu,cpuacct:/job",
            {"cpu,cpuacct/job/cpu.cfs_quota_us": "50", "cpu,cpuacct/job/cpu.cfs_period_us": "50"},
        ),
    ],
)
def test_a_control_groups_limit_is_seen_in_both_versions(tmp_path, monkeypatch, line, files):
    for name, text in {"../../../proc/self/cgroup": line, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True), path.write_text(text)
    monkeypatch.setattr(process, "control_groups", partial(process.control_groups, root=tmp_path))
    monkeypatch.setattr(process.os, "sched_getaffinity", lambda _: range(8))
    assert process.usable_cores() == 1


def test_the_usual_power_cap_is_no_warning(gpu):
    gpu([], 0x4)
    assert gpu_warnings() == []


def test_a_gpu_that_nvml_does_not_know_is_no_error():
    assert gpu_warnings() == []


def test_a_cpu_hog_is_reported(monkeypatch):
    monkeypatch.setattr(
        interference.os,
        "sched_getaffinity",
        lambda _, real=interference.os.sched_getaffinity: {min(real(0))},
    )
    core = min(interference.os.sched_getaffinity(0))
    monitor = interference.Monitor()
    hog = subprocess.Popen(
        [sys.executable, "-c", f"import os\nos.sched_setaffinity(0, [{core}])\nwhile 1: pass"]
    )
    try:
        with monitor.during([]):
            time.sleep(1)
    finally:
        hog.kill()
        hog.wait()
    assert "The machine was busy" in monitor.warnings()[0]


def test_two_workers_must_fit_in_host_and_gpu_memory():
    def status(idle, reserved=None):
        gpu = reserved and Gpu("", "a", None, free_bytes=10 * 2**30, reserved_bytes=reserved)
        return Status("cuda", "", "", gpu=gpu, resident_bytes=idle, free_bytes=2**34)

    assert interference.second_worker_fits([status(2**20, 4 * 2**30)])
    assert not interference.second_worker_fits([status(2**20, 4 * 2**30)] * 2)
    assert not interference.second_worker_fits([status(2**50)])


def test_a_loader_bound_block_is_whole_cycles_of_its_workers():
    assert block_size_for("cpu", 0.2, loader_workers=3, loader_share=0.6) == BlockSize(
        steps=3, lead_in=3
    )
    assert block_size_for("cuda", 0.02, loader_workers=6, loader_share=0) == BlockSize(
        steps=24, lead_in=1
    )
