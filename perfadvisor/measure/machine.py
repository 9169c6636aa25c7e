"""What this machine has that training speed depends on."""

import contextlib
import os
import shutil
import subprocess

import pynvml

from perfadvisor.measure.worker import Reply
from perfadvisor.report.doctor_results import Facility

#: Loader workers pass their batches through /dev/shm, and Docker's default of 64 MiB is too little.
ENOUGH_SHARED_BYTES = 2**30


def _driver() -> str | None:
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    return None


def _version_of(program: str) -> str | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
        done = subprocess.run([program, "--version"], capture_output=True, check=True, timeout=20)
        return done.stdout.decode(errors="replace").splitlines()[0]
    return None


def describe_machine(facts: Reply) -> list[Facility]:
    """`facts` is what torch said, in a subprocess."""
    shared = shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0
    gpus = facts["gpu_names"]
    found = {
        "GPUs": (
            ", ".join(f"{gpus.count(name)} × {name}" for name in dict.fromkeys(gpus)),
            "everything runs on the CPU",
        ),
        "Driver": (_driver(), "no NVIDIA driver answers"),
        "CUDA": (facts["cuda"], "this is a CPU build of torch"),
        "NCCL": (facts["nccl"], "ranks cannot each have a GPU"),
        "Apex": (facts["apex"], "fused_sgd uses torch's own"),
        "nsys": (_version_of("nsys"), "install Nsight Systems to see the NVTX ranges"),
        "Compiler": (_version_of(os.environ.get("CXX", "g++")), "compile needs g++ on a CPU"),
        "Triton": (facts["triton"], "compile needs it on a GPU"),
        "Shared memory": (
            shared >= ENOUGH_SHARED_BYTES and f"{shared / 2**30:.1f} GiB free",
            f"{shared >> 20} MiB in /dev/shm is little for loaders; in Docker add --shm-size",
        ),
    }
    return [
        Facility(name=name, present=bool(version), detail=version or advice)
        for name, (version, advice) in found.items()
    ]
