"""Reads plugins' metadata for the coordinator, which imports neither torch nor any plugin.

    describe ANSWERS machine|plugins LOCATION...

The first answer describes the machine, or is null. Each answer is written immediately, so that the
coordinator can tell which plugin crashed or hung.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import os
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path

from perfadvisor.hooks import Training
from perfadvisor.protocol import Description, Machine, encode
from perfadvisor.worker.faults import describe_error
from perfadvisor.worker.plugin import Plugin


def _has_apex() -> bool:
    """Whether NVIDIA's Apex loads.

    PyPI's `apex` is an unrelated project, and a build for another torch fails to import.
    """
    with contextlib.suppress(Exception):
        return bool(importlib.import_module("amp_C"))
    return False


def _machine() -> tuple[Machine, Training]:
    import torch  # reading a plugin file alone may not need it

    from perfadvisor.worker.process import usable_cores

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    has_nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
    machine = Machine(
        gpus=[torch.cuda.get_device_name(index) for index in range(gpus)],
        cores=usable_cores(),
        cuda=torch.version.cuda,
        nccl=".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None,
        has_apex=_has_apex(),
        has_triton=bool(find_spec("triton")),
    )
    device = torch.device("cuda" if gpus else "cpu")
    return machine, Training(device, "workload", cores=machine.cores)


def describe(location: str, training: Training | None = None) -> Description:
    try:
        plugin = Plugin(location)
        metadata = dataclasses.asdict(plugin.metadata())
        return Description(
            metadata, plugin.call("unavailable", training=training) if training else None
        )
    except (Exception, SystemExit) as error:
        return Description(error=describe_error(error), traceback=traceback.format_exc())


def main(file: str, wanted: str, *locations: str) -> None:
    with Path(file).open("wb", buffering=0) as answers:
        machine, training = _machine() if wanted == "machine" else (None, None)
        answers.write(encode(machine))
        for location in locations:
            answers.write(encode(describe(location, training)))
    os._exit(0)  # a plugin's threads or exit handlers must not hold the coordinator up


if __name__ == "__main__":
    main(*sys.argv[1:])
