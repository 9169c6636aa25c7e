"""Reads plugins' cards for the coordinator, which imports neither torch nor any plugin.

Usage: describe REQUEST.json ANSWERS.jsonl. Each answer is written at once, so that the
coordinator can tell which plugin crashed or hung.
"""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from perfadvisor.hooks import Training
from perfadvisor.worker.plugin import Plugin
from perfadvisor.worker.process import describe_error


def _machine() -> dict[str, Any]:
    import torch

    from perfadvisor.worker.environment import usable_cores

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    has_nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
    return {
        "gpus": gpus,
        "cores": usable_cores(),
        "gpu_names": [torch.cuda.get_device_name(index) for index in range(gpus)],
        "cuda": torch.version.cuda,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None,
        # PyPI's `apex` is another project, and has no such extension.
        "apex": "built with its CUDA extensions" if find_spec("amp_C") else None,
        "triton": "installed" if find_spec("triton") else None,
    }


def _describe(location: str, machine: dict[str, Any] | None) -> dict[str, Any]:
    try:
        plugin = Plugin(location)
        answer: dict[str, Any] = {"card": dataclasses.asdict(plugin.card())}
        if machine:
            import torch

            device = torch.device("cuda" if machine["gpus"] else "cpu")
            training = Training(device, "workload", cores=machine["cores"])
            answer["unavailable"] = plugin.call("unavailable", training=training)
        return answer
    except (Exception, SystemExit) as error:
        import traceback

        return {"error": describe_error(error), "traceback": traceback.format_exc()}


def main() -> None:
    request = json.loads(Path(sys.argv[1]).read_bytes())
    with Path(sys.argv[2]).open("w", buffering=1) as answers:
        machine = _machine() if request["machine"] else None
        print(json.dumps(machine), file=answers)
        for location in request["locations"]:
            print(json.dumps(_describe(location, machine), default=str), file=answers)
    os._exit(0)  # a plugin's threads or exit handlers must not hold the coordinator up


if __name__ == "__main__":
    main()
