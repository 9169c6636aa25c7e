"""`perfadvisor doctor`: describes the machine, and runs the contract test on each plugin."""

import contextlib
import os
import shutil
import subprocess

import pynvml

from perfadvisor.commands._job import Job
from perfadvisor.commands._progress.measuring import Display
from perfadvisor.kit.contract import CLAUSES, Contract
from perfadvisor.measure.environment import describe_environment
from perfadvisor.process.scratch import Scratch
from perfadvisor.protocol import Machine
from perfadvisor.registry import selection
from perfadvisor.registry.catalog import read_catalog
from perfadvisor.report import terminal
from perfadvisor.report.folder import ResultFolder
from perfadvisor.report.printing import print_result
from perfadvisor.report.tables import machine_table
from perfadvisor.results.doctor import DoctorResult, Facility
from perfadvisor.workload.cluster import require_no_launcher
from perfadvisor.workload.request import read_plugin_settings

#: Loader workers pass their batches through /dev/shm, and Docker's default of 64 MiB is too little.
ENOUGH_SHARED_BYTES = 2**30


def _driver() -> str | None:
    """Return the NVIDIA driver's version, or None if no driver responds."""
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    return None


def _version_of(program: str) -> str | None:
    """Return the first line of `program --version`, or None if the program does not run."""
    with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
        done = subprocess.run([program, "--version"], capture_output=True, check=True, timeout=20)
        return done.stdout.decode(errors="replace").splitlines()[0]
    return None


def describe_machine(machine: Machine) -> list[Facility]:
    shared_bytes = shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0
    gpus = machine.gpus
    # Each entry has what was found, and the text to show if nothing was.
    facilities = {
        "GPUs": (
            ", ".join(f"{gpus.count(name)} × {name}" for name in dict.fromkeys(gpus)),
            "everything runs on the CPU",
        ),
        "Driver": (_driver(), "no NVIDIA driver responds"),
        "CUDA": (machine.cuda, "this is a CPU build of torch"),
        "NCCL": (machine.nccl, "multi-GPU training needs it"),
        "Apex": (
            machine.has_apex and "built with its CUDA extensions",
            "fused_sgd uses torch's implementation",
        ),
        "nsys": (_version_of("nsys"), "install Nsight Systems to see the NVTX ranges"),
        "Compiler": (_version_of(os.environ.get("CXX", "g++")), "compile needs g++ on a CPU"),
        "Triton": (machine.has_triton and "installed", "compile needs it on a GPU"),
        "Shared memory": (
            shared_bytes >= ENOUGH_SHARED_BYTES and f"{shared_bytes / 2**30:.1f} GiB free",
            f"{shared_bytes >> 20} MiB in /dev/shm is too little for loader workers; "
            "in Docker, add --shm-size",
        ),
    }
    return [
        Facility(name=name, present=bool(version), detail=version or advice)
        for name, (version, advice) in facilities.items()
    ]


def doctor(job: Job, full: bool) -> None:
    require_no_launcher("doctor")
    settings, device = read_plugin_settings(job.request.set), job.request.device or "auto"
    with ResultFolder.create("doctor", job.outputs) as folder, Scratch() as scratch:
        catalog = read_catalog(scratch, job.plugins, settings, fresh=True)
        chosen = catalog.plugins
        if job.opt and not selection.asks_for_all(job.opt):
            chosen = selection.select(catalog.plugins, job.opt, allow_conflicts=True)
        machine = describe_machine(catalog.machine)
        # Show this first, since it may explain a failure below.
        terminal.show([machine_table(machine)])
        with Display() as display:
            contract = Contract(scratch, catalog, device, display.activity, folder.save_log)
            clauses = CLAUSES if full else CLAUSES[:2]
            checks = [check for clause in clauses for check in contract.check(chosen, clause)]
        assert contract.first_baseline is not None
        result = DoctorResult(
            environment=describe_environment(*contract.first_baseline, pinned=True),
            settings={"optimizations": [plugin.label for plugin in chosen], "full": full},
            ok=all(check.outcome != "failed" for check in checks),
            machine=machine,
            checks=checks,
        )
        folder.save(result)
    print_result(result, with_header=False)
